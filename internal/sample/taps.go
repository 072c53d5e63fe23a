package sample

import (
	"encoding/binary"
	"math/bits"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// First is the feature that draws commands at random. It takes none, and goes
// before the other features so as to see those that they take.
type First struct{ *Sampler }

// Last is the feature that follows keys. It relays a followed key's reads
// itself, to see their replies, and so goes after the other features.
type Last struct{ *Sampler }

// Configure implements feature.Feature. What is sampled does not depend on the rules.
func (*Sampler) Configure(*policy.Config, *source.Set) {}

// Close implements feature.Feature.
func (s *Sampler) Close() { s.tasks.Close() }

// Handle implements feature.Feature.
func (s First) Handle(c feature.Client, cmd *feature.Command) bool {
	draw := cmd.Draw
	if _, ok := s.commands.passes(draw); ok {
		s.drawn(c, cmd, &s.commands, draw, event{kind: used})
	}
	if _, ok := s.telling.passes(draw); ok && cmd.Spec.Is(command.Write) {
		if role, guard := tells(cmd); role != Cache || guard != unguarded {
			s.drawn(c, cmd, &s.telling, draw, event{kind: marked, role: role, guard: guard})
		}
	}
	return false
}

func (s *Sampler) drawn(c feature.Client, cmd *feature.Command, d *dial, draw uint64, e event) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		var ok bool
		// The dial may narrow on the way through a long command.
		if e.scale, ok = d.passes(draw); !ok {
			return
		}
		if d.spend(commandBudget) && e.kind == marked {
			s.partial.Store(true)
		}
		e.key = keyOf(c.Identity().DB, cmd.Args[at])
		s.post(e)
		if cmd.Spec.Name == "" {
			return // An unknown command's other arguments may well be values.
		}
	}
}

// Handle implements feature.Feature.
func (s Last) Handle(c feature.Client, cmd *feature.Command) bool {
	if len(cmd.Args) < 2 {
		return false
	}
	switch cmd.Spec.Name {
	case "get", "getex", "hget", "hmget", "hgetall":
		return s.read(c, cmd, cmd.Args[1:2])
	case "mget":
		return s.read(c, cmd, cmd.Args[1:])
	case "set", "setex", "psetex", "setnx", "mset", "msetnx", "hset", "hmset", "eval", "evalsha", "fcall":
		s.change(c, cmd, write)
	case "expire", "pexpire", "expireat", "pexpireat":
		s.change(c, cmd, expiry)
	case "del", "unlink":
		s.change(c, cmd, removal)
	}
	return false
}

// follows reports whether a command on a key is observed, and what it then stands for.
func (s *Sampler) follows(name []byte, thinning *[1024]dial) (scale, repeats float64, ok bool) {
	if scale, ok = s.followed.passes(scatter(name, s.seed.Load())); !ok {
		return 0, 0, false
	}
	own := dialOf(thinning, feature.KeyOf(name))
	if repeats, ok = own.passes(rand.Uint64()); !ok {
		return 0, 0, false
	}
	if hot, busy := own.spend(oneKeyBudget), s.followed.spend(followedBudget); hot || busy {
		s.partial.Store(true)
	}
	return scale, repeats, true
}

// scatter is a hash that costs much less than feature.KeyOf, which matters since nearly every command pays for it.
func scatter(name []byte, seed uint64) uint64 {
	mix := func(word uint64) uint64 {
		high, low := bits.Mul64(word, 0x9e3779b97f4a7c15)
		return high ^ low
	}
	hash := seed + uint64(len(name))
	if len(name) < 8 {
		for _, c := range name {
			hash = bits.RotateLeft64(hash, 8) ^ uint64(c)
		}
		return mix(mix(hash))
	}
	for rest := name; len(rest) > 8; rest = rest[8:] {
		hash = mix(hash ^ binary.LittleEndian.Uint64(rest))
	}
	return mix(mix(hash ^ binary.LittleEndian.Uint64(name[len(name)-8:])))
}

// dialOf leaves out the hash's lowest bit, which is always set.
func dialOf(dials *[1024]dial, hash feature.Key) *dial {
	return &dials[int(uint32(hash)>>1)%len(dials)]
}

func observed(c feature.Client, name []byte, kind eventKind, scale, repeats float64) event {
	return event{key: keyOf(c.Identity().DB, name), kind: kind, seat: c.Seat(), at: time.Now(), scale: scale, repeats: repeats}
}

func (s *Sampler) change(c feature.Client, cmd *feature.Command, kind eventKind) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		scale, repeats, ok := s.follows(cmd.Args[at], &s.writes)
		if !ok {
			continue
		}
		e := observed(c, cmd.Args[at], kind, scale, repeats)
		_, e.guard = tells(cmd)
		e.ttl = ttlOf(cmd, e.at)
		reads := dialOf(&s.reads, e.hash)
		e.wellSeen = s.followed.steady(e.at) && reads.shift.Load() == 0 && reads.steady(e.at)
		s.post(e)
	}
}

func (s *Sampler) read(c feature.Client, cmd *feature.Command, names [][]byte) bool {
	var p *probe
	for i, name := range names {
		scale, repeats, ok := s.follows(name, &s.reads)
		if !ok {
			continue
		}
		e := observed(c, name, queuedRead, scale, repeats)
		if c.State()&feature.InMulti != 0 {
			s.post(e)
			continue
		}
		if p == nil {
			p = probes.Get().(*probe)
			p.sampler, p.several, p.reads = s, cmd.Spec.Name == "mget", p.reads[:0]
		}
		e.ofHash = cmd.Spec.Type == command.Hash
		p.reads = append(p.reads, probed{i, e})
	}
	if p != nil {
		c.Relay(feature.Request{Raw: cmd.Raw, Hook: p})
	}
	return p != nil
}

// probe is the hook that tells a followed key's hits from its misses.
type probe struct {
	sampler *Sampler
	several bool // the reply has an element for each key
	reads   []probed
}

var probes = sync.Pool{New: func() any { return new(probe) }}

type probed struct {
	index int // among the command's keys
	event
}

// Replied implements feature.Hook.
func (p *probe) Replied(_ feature.Call, reply []byte) []byte {
	answers := reply
	if p.several {
		answers = resp.Contents(reply)
	}
	var answer []byte
	next := 0
	for _, read := range p.reads {
		for ; next <= read.index; next++ {
			answer, answers = resp.Cut(answers)
		}
		if len(answer) == 0 || resp.IsError(answer) {
			continue
		}
		if read.kind = hit; isEmpty(answer) {
			read.kind = miss
		}
		p.sampler.post(read.event)
	}
	probes.Put(p)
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
