package cache

import (
	"bytes"
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/local"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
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
		keys++
		if first == nil {
			if r := s.match(db, cmd.Args[at]); r != nil && r.covers(spec) {
				first, key = r, cmd.Args[at]
			}
		}
		if spec.Op() == command.Exists {
			if r := s.match(db, cmd.Args[at]); r != nil && r.aside != nil {
				r.aside.NoteExists(cmd.Args[at])
			}
		}
	}
	if first == nil {
		return false
	}
	if keys > 1 || first.groups.HasSpellings() {
		awaitSpellings(c)
		s.vetSpellings(c, cmd)
	}
	due := 0
	if first.aside != nil && first.aside.Refreshes() {
		due = s.dueKey(c, cmd)
	}
	switch {
	case c.State()&feature.InMulti != 0:
		s.queueRead(c, cmd)
	case due > 0 && spec.Op() != command.GetValues:
		hook := &readHook{rule: first, exact: spec.Op() == command.GetValue, due: true}
		c.Send(feature.Request{Raw: cmd.Raw, Hook: hook, Note: cmd.Raw, Key: feature.KeyOf(key)})
	case due == 0 && first.Local > 0 && first.readLocally(c, cmd, key):
		return true
	case spec.Op() == command.GetValue:
		c.Send(feature.Request{Filter: &first.getHook, Key: feature.KeyOf(key)})
	case spec.Op() == command.GetValues:
		request := feature.Request{Raw: cmd.Raw, Hook: &mgetHook{ruleset: s, due: due}, Note: cmd.Raw, Key: feature.AnyKey}
		if keys == 1 {
			request.Key = feature.KeyOf(key)
		}
		c.Send(request)
	case spec.Op() == command.Exists:
		s.exists(c, cmd)
	case spec.Role == command.Watch:
		s.watch(c, cmd)
	case keys == 1 && first.brackets(c, cmd, key):
		hook := &readHook{rule: first, bracketed: true}
		c.Send(bracket(feature.Request{Raw: cmd.Raw, Hook: hook, Note: cmd.Raw, Key: feature.KeyOf(key)}, key))
	case keys == 1:
		c.Send(feature.Request{Filter: &first.readHook, Key: feature.KeyOf(key)})
	default:
		// With several keys, as in ZUNION, the reply does not show which was missing.
		if err := s.preload(c, cmd); err != nil {
			c.Reply(resp.Error(err))
			return true
		}
		return false
	}
	return true
}

// covers reports whether a read of one of the rule's keys loads it or is held for it.
func (r *rule) covers(spec *command.Spec) bool {
	if r.through != nil {
		return spec.Type == r.valueType || spec.Op() == command.Exists || spec.Role == command.Watch
	}
	return command.GetValue <= spec.Op() && spec.Op() <= command.GetHash
}

// readHook looks at the reply to a read of one key. With a ticket, which is the right to keep a local copy, a PTTL was sent after the read.
type readHook struct {
	*rule
	exact     bool // only nil means that the key is not there, as for GET
	due       bool // a cache-aside hit may become an early nil
	bracketed bool // the read was sent between two PEXPIRETIMEs: see read_part.go
	ticket    *local.Ticket
}

func (h *readHook) misses(reply []byte) bool {
	// An empty string is no cache-aside miss: none of the reads that cache-aside covers gives one for an absent key.
	// While a rule is being cleared after lost invalidations, it is distrusted, and every read counts as a miss.
	return resp.IsNull(reply) || !h.exact && looksAbsent(reply) && (h.through != nil || !bytes.Contains(reply, emptyString)) || h.distrusted()
}

// Passes reports whether the reply is a plain hit that can go straight to the client, and counts it if so. Other replies go to Replied.
func (h *readHook) Passes(clientID int, request, reply []byte) bool {
	if resp.IsError(reply) || h.misses(reply) || h.refreshesOnHit() && !h.Due.Ahead(h.set.onlyKey(request)) {
		return false
	}
	h.Stats.Hits.Add(clientID, 1)
	return true
}

func (h *readHook) Replied(call feature.Call, replies []byte) []byte {
	present := false
	if h.bracketed {
		replies, present = unbracket(replies)
	}
	reply, pttl := resp.Cut(replies)
	if resp.IsError(reply) {
		return reply
	}
	key, absent := h.set.onlyKey(call.Note()), h.misses(reply)
	if absent && !h.exact {
		h.noteAbsence(call.Note(), h.bracketed, present)
		absent = !present || h.distrusted()
	}
	if h.ticket != nil {
		h.keepCopy(h.ticket, absent, reply, pttl)
	}
	if !absent {
		h.hit(call, key)
		if !h.due {
			return reply
		}
	}
	// A copy of a negative answer needs the entry's life, which only a flight finds out.
	if h.through != nil && h.ticket == nil && h.through.ExpectsNegatives() && (resp.IsNull(reply) || !h.exact && looksAbsent(reply)) {
		h.checkNegative(call, key, reply, h.exact)
	} else {
		h.set.finishOne(call, &lookup{rule: h.rule, key: key, request: call.Note(), reply: bytes.Clone(reply), absent: absent, ticket: h.ticket})
	}
	return nil
}

// parse splits a request that was kept as bytes. It appends the arguments to buf, which callers keep on their stack.
func (s *ruleset) parse(request []byte, buf [][]byte) (*command.Spec, [][]byte) {
	args, _ := resp.Args(request, buf)
	return s.redis.Commands().Lookup(args), args
}

// onlyKey returns the key of a request that has just one.
func (s *ruleset) onlyKey(request []byte) []byte {
	var buf [8][]byte
	spec, args := s.parse(request, buf[:0])
	for at := range spec.Keys(args) {
		return args[at]
	}
	return nil
}

// refreshesOnHit reports whether a hit may start a refresh. A cache-aside rule decides that before it sends the read, in dueKey.
func (r *rule) refreshesOnHit() bool { return r.through != nil && r.Due != nil }

// hit counts a read that found its key.
func (r *rule) hit(call feature.Call, key []byte) {
	r.Stats.Hits.Add(call.Peer().ID, 1)
	if r.through != nil {
		r.through.RefreshIfDue(key)
	}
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
	ticket  *local.Ticket // for a copy of a negative answer; may be nil
	// For an MGET, among is all the values that Redis answered, and at is this key's index in them.
	among [][]byte
	at    int
}

// requester is the client that a read is answered for.
type requester struct {
	clientID int
	identity *upstream.Identity
	tracking bool
	arrived  time.Time
	left     *atomic.Bool // set once the client has left; nil if the command must run even then

	mu      sync.Mutex
	notices []byte // invalidations to follow the reply
}

func newRequester(clientID int, identity *upstream.Identity, state feature.State) *requester {
	return &requester{clientID: clientID, identity: identity, tracking: state&feature.Tracking != 0, arrived: time.Now()}
}

func requesterOf(call feature.Call) *requester {
	peer := call.Peer()
	who := newRequester(peer.ID, call.Identity(), call.State())
	who.left = peer.Left
	return who
}

// finishOne is finishLater for a read of one key.
func (s *ruleset) finishOne(call feature.Call, l *lookup) {
	if l.rule.through == nil {
		s.finishLater(call, []*lookup{l}, func(answers [][]byte) []byte { return answers[0] })
		return
	}
	who := requesterOf(call)
	s.tasks.Go(func() {
		answer := l.answerThrough(who)
		call.Finish(append(answer, who.notices...))
	})
}

// finishLater answers the lookups side by side, and finishes call with what join makes of the answers.
func (s *ruleset) finishLater(call feature.Call, lookups []*lookup, join func(answers [][]byte) []byte) {
	answers := make([][]byte, len(lookups))
	if !slices.ContainsFunc(lookups, func(l *lookup) bool { return l.rule.through != nil }) {
		answerAside(call, lookups, answers, func(refusal error) {
			if refusal != nil {
				call.Finish(resp.Error(refusal))
			} else {
				call.Finish(join(answers))
			}
		})
		return
	}
	// The reader arrives now, when Redis has run all that its connection sent before the read.
	who := requesterOf(call)
	asideAnswered := make(chan error, 1)
	answerAside(call, lookups, answers, func(refusal error) { asideAnswered <- refusal })
	s.tasks.Go(func() {
		err := each(len(lookups), func(i int) error {
			if lookups[i].rule.through == nil {
				return nil
			}
			answers[i] = lookups[i].answerThrough(who)
			return resp.Err(answers[i])
		})
		if err = cmp.Or(err, <-asideAnswered); err != nil {
			call.Finish(append(resp.Error(err), who.notices...))
		} else {
			call.Finish(append(join(answers), who.notices...))
		}
	})
}
