package sample

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Configure implements feature.Service. What is sampled does not depend on the rules.
func (*Sampler) Configure(*policy.Config, *source.Set) {}

// Close implements feature.Service.
func (s *Sampler) Close() { s.tasks.Close() }

// Observe samples commands at random, including those that other features answer.
func (s *Sampler) Observe(c feature.Client, cmd *feature.Command) {
	draw := cmd.Draw
	if _, ok := s.commands.admits(draw); ok {
		s.observeKeys(c, cmd, &s.commands, draw, event{kind: used})
	}
	if _, ok := s.nonCacheWrites.admits(draw); ok && cmd.Spec.Is(command.Write) {
		if sign, ok := signOf(cmd); ok {
			s.observeKeys(c, cmd, &s.nonCacheWrites, draw, event{kind: marked, sign: sign, repeats: 1})
		}
	}
}

func (s *Sampler) observeKeys(c feature.Client, cmd *feature.Command, rate *samplingRate, draw uint64, e event) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		var ok bool
		// The rate may fall on the way through a command with many keys.
		if e.scale, ok = rate.admits(draw); !ok {
			return
		}
		if rate.spend(commandBudget) && e.kind == marked {
			s.partial.Store(true)
		}
		e.key = keyOf(c.Identity().DB, cmd.Args[at])
		s.post(e)
		if cmd.Spec.Name == "" {
			return // An unknown command's other arguments may well be values.
		}
	}
}

// Handle observes the commands on followed keys. It relays such a key's reads itself, in order to see their replies, so it must come
// after every other feature.
func (s *Sampler) Handle(c feature.Client, cmd *feature.Command) bool {
	if len(cmd.Args) < 2 {
		return false
	}
	switch op := cmd.Spec.Op(); {
	case op == command.GetValue, op == command.GetField, op == command.GetFields, op == command.GetHash:
		return s.read(c, cmd, cmd.Args[1:2])
	case op == command.GetValues:
		return s.read(c, cmd, cmd.Args[1:])
	case storesEntry(cmd.Spec), op == command.RunScript:
		s.change(c, cmd, write)
	case op == command.Expire:
		s.change(c, cmd, expiry)
	}
	return false
}

// follows reports whether a command on a key is in the sample. If so, the key stands for scale keys, and the command stands for
// repeats commands on each of them.
func (s *Sampler) follows(name []byte, perKey *[1024]samplingRate) (scale, repeats float64, ok bool) {
	hash := feature.KeyOf(name)
	if scale, ok = s.followed.admits(uint64(hash) ^ s.seed.Load()); !ok {
		return 0, 0, false
	}
	rate := rateOf(perKey, hash)
	if repeats, ok = rate.admits(rand.Uint64()); !ok {
		return 0, 0, false
	}
	if hot, busy := rate.spend(oneKeyBudget), s.followed.spend(followedBudget); hot || busy {
		s.partial.Store(true)
	}
	return scale, repeats, true
}

// rateOf picks a key's sampling rate by its hash. It ignores the lowest bit, which feature.KeyOf always sets.
func rateOf(rates *[1024]samplingRate, hash feature.Key) *samplingRate {
	return &rates[int(uint32(hash)>>1)%len(rates)]
}

func newEvent(c feature.Client, name []byte, kind eventKind, scale, repeats float64) event {
	return event{key: keyOf(c.Identity().DB, name), kind: kind, client: c.Peer().Closed, at: time.Now(), scale: scale, repeats: repeats}
}

func (s *Sampler) change(c feature.Client, cmd *feature.Command, kind eventKind) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		scale, repeats, ok := s.follows(cmd.Args[at], &s.writes)
		if !ok {
			continue
		}
		e := newEvent(c, cmd.Args[at], kind, scale, repeats)
		_, isSign := signOf(cmd)
		reads := rateOf(&s.reads, e.hash)
		e.unaskedIsSign = !isSign && s.followed.steady(e.at) && reads.shift.Load() == 0 && reads.steady(e.at)
		s.post(e)
	}
}

func (s *Sampler) read(c feature.Client, cmd *feature.Command, names [][]byte) bool {
	if c.State()&feature.InMulti != 0 {
		return false // No rule holds such a read.
	}
	var hook *readHook
	for i, name := range names {
		scale, repeats, ok := s.follows(name, &s.reads)
		if !ok {
			continue
		}
		if hook == nil {
			hook = readHooks.Get().(*readHook)
			hook.sampler, hook.several, hook.reads = s, cmd.Spec.Op() == command.GetValues, hook.reads[:0]
		}
		hook.reads = append(hook.reads, observedRead{i, newEvent(c, name, hit, scale, repeats)})
	}
	if hook != nil {
		c.Send(feature.Request{Raw: cmd.Raw, Hook: hook})
	}
	return hook != nil
}

// readHook tells a followed key's hits from its misses.
type readHook struct {
	sampler *Sampler
	several bool // the reply has an element for each key
	reads   []observedRead
}

var readHooks = sync.Pool{New: func() any { return new(readHook) }}

type observedRead struct {
	index int // among the command's keys
	event
}

// Replied implements feature.Hook.
func (hook *readHook) Replied(_ feature.Call, reply []byte) []byte {
	answers := reply
	if hook.several {
		answers = resp.Contents(reply)
	}
	var answer []byte
	next := 0
	for _, read := range hook.reads {
		for ; next <= read.index; next++ {
			answer, answers = resp.Cut(answers)
		}
		if len(answer) == 0 || resp.IsError(answer) {
			continue
		}
		if isEmpty(answer) {
			read.kind = miss
		}
		hook.sampler.post(read.event)
	}
	readHooks.Put(hook)
	return reply
}

// isEmpty reports whether a reply is nil, or an aggregate of nothing else.
func isEmpty(reply []byte) bool {
	if reply[0] != '*' && reply[0] != '%' {
		return resp.IsNull(reply)
	}
	for element, rest := []byte(nil), resp.Contents(reply); len(rest) > 0; {
		if element, rest = resp.Cut(rest); !resp.IsNull(element) {
			return false
		}
	}
	return true
}
