package cache

import (
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// rereadRounds is how often an entry may vanish under a reader before that reader loads a copy for itself.
const rereadRounds = 2

// answerThrough returns the answer to a read that did not find its read-through key, or found an entry that is distrusted.
func (l *lookup) answerThrough(who *requester) (answer []byte) {
	r := l.rule
	var buf [4][]byte
	spec, _ := r.set.parse(l.request, buf[:0])
	op := spec.Op()
	found := !resp.IsNull(l.reply) && (op == command.GetRank || !looksAbsent(l.reply))
	if found && op == command.GetRank && !r.distrusted() {
		r.Stats.Hits.Add(who.clientID, 1) // The reply was rank 0, which looksAbsent cannot tell from a miss.
		return l.reply
	}
	out := r.through.Read(l.key, readthrough.Reader{Arrived: who.arrived, ClientID: who.clientID, Left: who.left})
	switch {
	case op == command.GetValue || op == command.GetValues:
		answer = r.value(who, l.key, out)
	case op == command.Exists && out.Err == nil && !out.Missing:
		answer = redcon.AppendInt(nil, 1)
	default:
		args, _ := resp.Args(l.request, nil)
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
		return redcon.AppendBulk(make([]byte, 0, len("$536870912\r\n\r\n")+len(out.Value.Bytes)), out.Value.Bytes)
	case r.NegativeValue != nil:
		return redcon.AppendBulkString(nil, *r.NegativeValue)
	}
	return resp.Null(who.identity.Protocol)
}

// notice queues an invalidation for a client with tracking that gets a value which is not stored. Redis would never send one for it.
func (who *requester) notice(key []byte, out *readthrough.Outcome) {
	if out.Stored || !who.tracking || who.identity.Protocol != 3 {
		return
	}
	who.mu.Lock()
	defer who.mu.Unlock()
	who.notices = resp.AppendCommand(append(who.notices, ">2\r\n$10\r\ninvalidate\r\n"...), key)
}

// reread runs a read other than GET again once its key is loaded, so that Redis computes the reply. It returns nil if the row is missing.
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
			reply, sound = r.readScratch(who, key, args, out)
			who.notice(key, out)
		}
		switch {
		case sound:
			return reply
		case round < rereadRounds:
			out, _ = r.through.Await(key, readthrough.Reader{Arrived: r.Now(), Left: who.left})
		case round == rereadRounds:
			out = r.through.Query(key)
		default:
			return resp.Error(errNotKept)
		}
	}
}

// deadline returns when key expires, in Unix milliseconds, or a negative number.
// Each entry draws its own TTL, so the deadline tells an entry from its successor.
func (r *rule) deadline(key []byte) int64 {
	deadline, err := r.set.redis.Own(r.DB).Do(r.Tasks.Context(), "PEXPIRETIME", key).Int64()
	if err != nil {
		return -2
	}
	return deadline
}

// readScratch runs a read on the scratch copy of a value that was not stored. sound is false if that copy has vanished.
func (r *rule) readScratch(who *requester, key []byte, args [][]byte, out *readthrough.Outcome) (reply []byte, sound bool) {
	scratch, err := r.through.Scratch(key, out)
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
