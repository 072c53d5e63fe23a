package cache

import (
	"slices"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// rereadRounds is how often an entry may vanish under a reader before that reader loads a copy for itself.
const rereadRounds = 2

// readThrough returns the answer to a read that did not find its key.
func (r *rule) readThrough(who *reader, l *lookup) []byte {
	args, _ := resp.Args(l.request, nil)
	op := r.set.redis.Commands().Lookup(args).Op()
	if op == command.GetRank && !resp.IsNull(l.reply) && !r.distrusted() {
		r.stats.hits.Add(who.seat, 1) // Rank 0 only looks like nothing.
		return l.reply
	}
	out := r.resolve(l.key, who.arrived, who.seat)
	var answer []byte
	switch {
	case op == command.GetValue || op == command.GetValues:
		answer = r.value(who, l.key, out)
	case op == command.Exists && out.err == nil && !out.missing:
		answer = redcon.AppendInt(nil, 1)
	default:
		if answer = r.reread(who, *who.identity, l.key, args, out); answer == nil && (looksAbsent(l.reply) && op != command.GetRank || resp.IsNull(l.reply)) {
			answer = l.reply
		} else if answer == nil {
			answer = r.set.redis.Do(*who.identity, l.request)[0] // Redis had a value that was not trusted.
		}
	}
	r.keepNegative(l.ticket, answer, out)
	return answer
}

// value answers a GET.
func (r *rule) value(who *reader, key []byte, out *outcome) []byte {
	switch {
	case out.err != nil:
		return resp.Error(out.err)
	case !out.missing:
		who.notice(key, out)
		return redcon.AppendBulk(nil, out.value.Bytes)
	case r.NegativeValue != nil:
		return redcon.AppendBulkString(nil, *r.NegativeValue)
	}
	return resp.Null(who.identity.Protocol)
}

// notice tells a client that caches replies to forget one that is not in Redis, which would never tell it.
func (who *reader) notice(key []byte, out *outcome) {
	if out.stored || !who.tracking || who.identity.Protocol != 3 {
		return
	}
	who.mu.Lock()
	defer who.mu.Unlock()
	who.notices = resp.AppendCommand(append(who.notices, ">2\r\n$10\r\ninvalidate\r\n"...), key)
}

// reread has Redis work out a read of a key that has been resolved. It returns nil if the row is missing.
func (r *rule) reread(who *reader, as upstream.Identity, key []byte, args [][]byte, out *outcome) []byte {
	for round := 1; ; round++ {
		var reply []byte
		var sound bool
		switch {
		case out.err != nil:
			return resp.Error(out.err)
		case out.missing:
			return nil
		case out.stored:
			reply = r.set.redis.Do(as, resp.AppendCommand(nil, args...))[0]
			sound = !looksAbsent(reply) || r.deadline(key) == out.deadline
		default:
			reply, sound = r.readScratch(who, args, out)
			who.notice(key, out)
		}
		switch {
		case sound:
			return reply
		case round < rereadRounds:
			out, _ = r.await(key, time.Now())
		case round == rereadRounds:
			out = r.query(key)
		default:
			return resp.Error(errNotKept)
		}
	}
}

// deadline returns when key expires, in Unix milliseconds, or a negative
// number. It tells one entry from the next, since each draws its own.
func (r *rule) deadline(key []byte) int64 {
	deadline, err := r.set.redis.Own(r.DB).Do(r.context(), "PEXPIRETIME", key).Int64()
	if err != nil {
		return -2
	}
	return deadline
}

// readScratch runs a read on the scratch copy of a value that was not stored.
func (r *rule) readScratch(who *reader, args [][]byte, out *outcome) (reply []byte, sound bool) {
	scratch, err := out.scratch()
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
