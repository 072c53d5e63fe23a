package cache

import (
	"bytes"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/local"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// read relays a read with a hook that looks at the reply. A hit passes through
// it; a miss is finished from another goroutine. Since Redis has answered the
// client's own command by then, it has also checked the client's access.
func (s *ruleset) read(c feature.Client, cmd *feature.Command) bool {
	db, spec := c.Identity().DB, cmd.Spec
	var first *rule
	var key []byte
	keys := 0
	for at := range spec.Keys(cmd.Args) {
		if keys++; first == nil {
			if r := s.match(db, cmd.Args[at]); r != nil && r.covers(spec) {
				first, key = r, cmd.Args[at]
			}
		}
	}
	switch {
	case first == nil:
		return false
	case c.State()&feature.InMulti != 0:
		s.queueRead(c, cmd)
	case first.Local > 0 && first.readLocally(c, cmd, key):
	case spec.Op() == command.GetValue:
		c.RelayScreened(cmd, getHook{first}, feature.KeyOf(key))
	case spec.Op() == command.GetValues:
		request := feature.Request{Raw: cmd.Raw, Hook: mgetHook{s}, Note: cmd.Raw, Key: feature.AnyKey}
		if keys == 1 {
			request.Key = feature.KeyOf(key)
		}
		c.Relay(request)
	case spec.Op() == command.Exists:
		s.exists(c, cmd)
	case spec.Role == command.Watch:
		s.watch(c, cmd)
	case keys == 1:
		c.RelayScreened(cmd, readHook{first}, feature.KeyOf(key))
	default:
		// With several keys, as in ZUNION, the reply does not show which was missing.
		if failure := s.preloadSources(c, cmd); failure != nil {
			c.Reply(failure)
			return true
		}
		return false
	}
	return true
}

// covers reports whether a read of one of the rule's keys loads it or is held for it.
func (r *rule) covers(spec *command.Spec) bool {
	if r.readsThrough() {
		return spec.Type == r.valueType || spec.Op() == command.Exists || spec.Role == command.Watch
	}
	switch spec.Op() {
	case command.GetValue, command.GetValues, command.GetField, command.GetFields, command.GetHash:
		return true
	default:
		return false
	}
}

// getHook is for GET, whose reply says exactly whether the key is there.
type getHook struct{ *rule }

func (h getHook) Passes(seat int, request, reply []byte) bool {
	return !resp.IsNull(reply) && h.plainHit(seat, request, reply)
}

func (h getHook) Replied(call feature.Call, reply []byte) []byte {
	return h.replied(call, reply, resp.IsNull(reply), nil)
}

// readHook is for any other read of one key.
type readHook struct{ *rule }

func (h readHook) Passes(seat int, request, reply []byte) bool {
	return !looksAbsent(reply) && h.plainHit(seat, request, reply)
}

func (h readHook) Replied(call feature.Call, reply []byte) []byte {
	return h.replied(call, reply, looksAbsent(reply), nil)
}

// plainHit counts a read that found its key, unless there is more to do about it.
func (r *rule) plainHit(seat int, request, reply []byte) bool {
	if resp.IsError(reply) || r.distrusted() {
		return false
	}
	if r.refreshBelow > 0 {
		var buf [8][]byte
		if args, _ := resp.Args(request, buf[:0]); !r.set.due.ahead(r.keyID(r.set.onlyKey(args))) {
			return false
		}
	}
	r.stats.hits.Add(seat, 1)
	return true
}

func (r *rule) replied(call feature.Call, reply []byte, absent bool, ticket *local.Ticket) []byte {
	if resp.IsError(reply) {
		return reply
	}
	if absent = absent || r.distrusted(); !absent && r.refreshBelow == 0 {
		r.stats.hits.Add(call.Client().Seat(), 1)
		return reply
	}
	var buf [8][]byte
	args, _ := resp.Args(call.Note(), buf[:0])
	key := r.set.onlyKey(args)
	// Of the reads that cache-aside covers, none answers an empty string for a key that is not there.
	absent = absent && (r.readsThrough() || !bytes.Contains(reply, emptyString))
	if !absent && r.hit(call, key) {
		return reply
	}
	l := &lookup{rule: r, key: key, request: call.Note(), reply: bytes.Clone(reply), absent: absent, ticket: ticket}
	r.set.finishLater(call, []*lookup{l}, func(answers [][]byte) []byte { return answers[0] })
	return nil
}

func (s *ruleset) onlyKey(args [][]byte) []byte {
	for at := range s.redis.Commands().Lookup(args).Keys(args) {
		return args[at]
	}
	return nil
}

// hit counts a read that found its key, and reports whether its reply can go to the client at once.
func (r *rule) hit(call feature.Call, key []byte) bool {
	r.stats.hits.Add(call.Client().Seat(), 1)
	switch {
	case r.refreshBelow == 0 || !r.set.due.reached(r, key):
	case r.readsThrough():
		r.refreshInBackground(key)
	default:
		return call.State() != 0
	}
	return true
}

var emptyString = []byte("$0\r\n")

// looksAbsent reports whether reply is what some read answers for a key that is not there.
func looksAbsent(reply []byte) bool {
	switch reply[0] {
	case ':', '$':
		return reply[1] == '0' || reply[1] == '-'
	case '*', '%', '~':
		const emptyScan = "*2\r\n$1\r\n0\r\n*0\r\n"
		for element, rest := []byte(nil), resp.Contents(reply); len(rest) > 0; {
			if element, rest = resp.Cut(rest); !looksAbsent(element) {
				return string(reply) == emptyScan
			}
		}
		return true
	}
	return reply[0] == '_'
}

// lookup is one key of a read whose reply cannot go to the client yet.
type lookup struct {
	rule    *rule
	key     []byte
	request []byte        // a read of this key alone
	reply   []byte        // what Redis answered
	absent  bool          // false for a cache-aside hit that is due for a refresh
	verdict verdict       // of a hold
	ticket  *local.Ticket // for a copy of a negative answer; may be nil
}

// reader is who a read is for.
type reader struct {
	seat     int
	identity *upstream.Identity
	tracking bool
	arrived  time.Time

	mu      sync.Mutex
	notices []byte // invalidations to follow the reply
}

func newReader(seat int, identity *upstream.Identity, state feature.State) *reader {
	return &reader{seat: seat, identity: identity, tracking: state&feature.Tracking != 0, arrived: time.Now()}
}

// finishLater answers the lookups side by side, and finishes call with what join makes of the answers.
func (s *ruleset) finishLater(call feature.Call, lookups []*lookup, join func(answers [][]byte) []byte) {
	// The reader arrives now, when Redis has run all that its connection sent before the read.
	who := newReader(call.Client().Seat(), call.Identity(), call.State())
	hold := s.lineUp(call, lookups)
	s.tasks.Go(func() {
		answers := make([][]byte, len(lookups))
		failure := each(len(lookups), func(i int) []byte {
			if l := lookups[i]; l.rule.readsThrough() {
				answers[i] = l.rule.readThrough(who, l)
			}
			return answers[i]
		})
		hold.wait()
		each(len(lookups), func(i int) []byte {
			if l := lookups[i]; !l.rule.readsThrough() {
				answers[i] = l.rule.readAside(who, l, hold)
			}
			return nil
		})
		reply := failure
		if reply == nil {
			reply = join(answers)
		}
		call.Finish(append(reply, who.notices...))
	})
}
