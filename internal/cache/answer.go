package cache

import (
	"bytes"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// rereadRounds is how often an entry may vanish under a reader before that reader loads a copy for itself.
const rereadRounds = 2

// answerThrough returns the answer to a read that did not find its read-through key, or is not trusted to have.
func (l *lookup) answerThrough(who *requester) (answer []byte) {
	r := l.rule
	args, _ := resp.Args(l.request, nil)
	op := r.set.redis.Commands().Lookup(args).Op()
	found := !resp.IsNull(l.reply) && (op == command.GetRank || !looksAbsent(l.reply))
	if found && op == command.GetRank && !r.distrusted() {
		r.Stats.Hits.Add(who.clientID, 1) // Rank 0 only looks like nothing.
		return l.reply
	}
	out := r.through.Resolve(l.key, who.arrived, who.clientID)
	switch {
	case op == command.GetValue || op == command.GetValues:
		answer = r.value(who, l.key, out)
	case op == command.Exists && out.Err == nil && !out.Missing:
		answer = redcon.AppendInt(nil, 1)
	default:
		answer = r.reread(who, *who.identity, l.key, args, out)
	}
	if answer == nil && found {
		answer = r.set.redis.Do(*who.identity, l.request)[0] // Only Redis knows its reply for an absent key.
	} else if answer == nil {
		answer = l.reply
	}
	if l.ticket != nil && out.Missing && out.Life > 0 {
		l.ticket.Keep(answer, true, min(r.Local, out.Life))
	}
	return answer
}

// value answers a GET.
func (r *rule) value(who *requester, key []byte, out *readthrough.Outcome) []byte {
	switch {
	case out.Err != nil:
		return resp.Error(out.Err)
	case !out.Missing:
		who.notice(key, out)
		return redcon.AppendBulk(nil, out.Value.Bytes)
	case r.NegativeValue != nil:
		return redcon.AppendBulkString(nil, *r.NegativeValue)
	}
	return resp.Null(who.identity.Protocol)
}

// notice tells a client that caches replies to forget one that is not in Redis, which would never tell it.
func (who *requester) notice(key []byte, out *readthrough.Outcome) {
	if out.Stored || !who.tracking || who.identity.Protocol != 3 {
		return
	}
	who.mu.Lock()
	defer who.mu.Unlock()
	who.notices = resp.AppendCommand(append(who.notices, ">2\r\n$10\r\ninvalidate\r\n"...), key)
}

// reread has Redis work out a read of a key that has been resolved. It returns nil if the row is missing.
func (r *rule) reread(who *requester, as upstream.Identity, key []byte, args [][]byte, out *readthrough.Outcome) []byte {
	for round := 1; ; round++ {
		var reply []byte
		var sound bool
		switch {
		case out.Err != nil:
			return resp.Error(out.Err)
		case out.Missing:
			return nil
		case out.Stored:
			reply = r.set.redis.Do(as, resp.AppendCommand(nil, args...))[0]
			sound = !looksAbsent(reply) || r.deadline(key) == out.Deadline
		default:
			reply, sound = r.readScratch(who, args, out)
			who.notice(key, out)
		}
		switch {
		case sound:
			return reply
		case round < rereadRounds:
			out, _ = r.through.Await(key, r.Now())
		case round == rereadRounds:
			out = r.through.Query(key)
		default:
			return resp.Error(errNotKept)
		}
	}
}

// deadline returns when key expires, in Unix milliseconds, or a negative
// number. It tells one entry from the next, since each draws its own.
func (r *rule) deadline(key []byte) int64 {
	deadline, err := r.set.redis.Own(r.DB).Do(r.Tasks.Context(), "PEXPIRETIME", key).Int64()
	if err != nil {
		return -2
	}
	return deadline
}

// readScratch runs a read on the scratch copy of a value that was not stored.
func (r *rule) readScratch(who *requester, args [][]byte, out *readthrough.Outcome) (reply []byte, sound bool) {
	scratch, err := out.Scratch()
	if err != nil {
		return resp.Error(err), true
	}
	args = slices.Clone(args)
	for at := range r.set.redis.Commands().Lookup(args).Keys(args) {
		args[at] = []byte(scratch)
	}
	redis := r.set.redis
	replies := redis.Do(redis.OwnIdentity(r.DB, who.identity.Protocol), resp.AppendCommand(nil, args...), resp.Command("EXISTS", scratch))
	return replies[0], !looksAbsent(replies[1])
}

// lineUp starts the hold for a command's missing cache-aside keys, or returns nil. It runs in the hook, and so in the order in which Redis answered.
func lineUp(call feature.Call, lookups []*lookup) (hold *aside.Hold) {
	for _, l := range lookups {
		if l.rule.aside == nil || !l.absent {
			continue
		}
		// What is read under WATCH or tracking must be what Redis saw being read.
		if l.rule.Hold > 0 && call.State() == 0 {
			if hold == nil {
				hold = aside.NewHold(call.Peer().ID, call.Peer().Gone, call.Hold(), len(lookups))
			}
			l.waiter = l.rule.aside.LineUp(hold, l.key)
		}
		l.rule.Stats.Misses.Inc()
	}
	return hold
}

// answerAside returns the answer for a cache-aside key once any hold on it has ended.
func (l *lookup) answerAside(who *requester) []byte {
	r := l.rule
	defer r.groups.Expect(l.key) //nolint:errcheck // The fill enters its key too.
	args, _ := resp.Args(l.request, nil)
	spec := r.set.redis.Commands().Lookup(args)
	if !l.absent {
		// A GETEX with a TTL has just renewed the entry.
		if spec.Is(command.Write) && len(args) > 2 || !r.aside.GivesEarlyNil(l.key) {
			return l.reply
		}
		switch null := resp.Null(who.identity.Protocol); spec.Op() {
		case command.GetHash:
			return append(l.reply[:1], "0\r\n"...)
		case command.GetFields:
			return append(redcon.AppendArray(nil, len(args)-2), bytes.Repeat(null, len(args)-2)...)
		default:
			return null
		}
	}
	filled := r.aside.Conclude(l.waiter, l.key, func() []byte {
		reply := r.set.redis.Do(*who.identity, l.request)[0]
		if resp.IsError(reply) {
			return nil
		}
		if spec.Op() == command.GetValues {
			reply = resp.Contents(reply)
		} else if spec.Is(command.Write) {
			r.aside.NoteLate(aside.LateExtend, l.key)
		}
		if bytes.Equal(reply, l.reply) {
			return nil
		}
		return reply
	})
	if filled != nil {
		return filled
	}
	return l.reply
}
