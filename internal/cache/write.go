package cache

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// plan is a client's write with what the rules add to it.
//
// A read-through key's companion is deleted both before and after the write.
// Without the first, a load of the old row could fill between the write and the
// second. Without the second, a load that began between the first and the write
// could leave a negative entry beside the written value.
type plan struct {
	set      *ruleset
	identity *upstream.Identity
	clientID int
	spec     *command.Spec
	original []byte // the client's command; valid until Handle returns
	inMulti  bool
	arrived  time.Time
	args     [][]byte // as they will be sent; valid until Handle returns
	changed  bool     // args are no longer the client's
	targets  []target
	replaces []feature.Key // read-through keys that it deletes or overwrites

	// before and after go on the client's connection if it is allowed them, else on the proxy's own.
	before, after [][]byte
	onOwn         bool
	// guards run in one transaction with the write.
	guards    [][]byte
	unguarded bool // the client may not run them
	// opening and closing keep the records of cache-aside keys. With enclosed, closing runs in one transaction with the write.
	opening, closing events
	enclosed         bool
	// elsewhere is more work for the proxy's own connection, once the write has run.
	elsewhere []func() error
	// finish, if set, makes the client's reply. It may block.
	finish  func(reply []byte, guards [][]byte) []byte
	refusal error
	related related
}

// target is a key under a rule that the write changes.
type target struct {
	rule *rule
	key  []byte
	// outdated is for the journal, which repeats the write as a delete should Redis lose it.
	outdated bool
}

func (s *ruleset) write(c feature.Client, cmd *feature.Command) bool {
	// Any write but a plain delete may return or keep a key's value, which a write to another spelling may have outdated.
	if name := cmd.Args[0]; s.indexes.HasSpellings() && !bytes.EqualFold(name, []byte("DEL")) && !bytes.EqualFold(name, []byte("UNLINK")) {
		if cmd.Spec.Op() != command.Replace {
			s.awaitSpellingsOf(c, cmd)
		}
		s.vetSpellings(c, cmd)
	}
	if cmd.Spec.Op() == command.GetValue && cmd.Spec.OpOn(cmd.Args, command.Updates) == command.GetValue {
		return s.getex(c, cmd)
	}

	if cmd.Spec.HidesKeys && s.holds {
		c.Keys().MarkWritten(feature.AnyKey, true)
	}

	var p *plan
	db, reads := c.Identity().DB, false
	for at, access := range cmd.Spec.Keys(cmd.Args) {
		r := s.match(db, cmd.Args[at])
		if r == nil {
			continue
		}
		if p == nil {
			p = s.newPlan(c, cmd)
		}
		op := cmd.Spec.OpOn(cmd.Args, access)
		reads = reads || op.Reads() || cmd.Spec.Op() == command.Read // HGETEX reads whatever else it does.
		if !op.Reads() {
			p.add(c, target{rule: r, key: bytes.Clone(cmd.Args[at])}, op)
		}
	}
	if db, key, ok := cmd.Spec.Arrival(cmd.Args); ok && s.match(db, key) != nil {
		if p == nil {
			p = s.newPlan(c, cmd)
		}
		p.addArrival(s.match(db, key), bytes.Clone(key))
	}
	if p == nil {
		return false
	}

	raw := cmd.Raw
	if p.changed {
		raw = resp.AppendCommand(nil, p.args...)
	}
	if p.refusal == nil && reads && !p.inMulti {
		p.refusal = s.preload(c, cmd)
	}
	switch {
	case p.refusal != nil:
		c.Reply(resp.Error(p.refusal))
	case p.inMulti:
		p.execute(c, raw, s.inputsOf(c, cmd))
	default:
		p.execute(c, raw, nil)
	}
	return true
}

func (s *ruleset) newPlan(c feature.Client, cmd *feature.Command) *plan {
	return &plan{set: s, identity: c.Identity(), clientID: c.Peer().ID, spec: cmd.Spec, original: cmd.Raw, args: cmd.Args, arrived: cmd.Arrived, inMulti: c.State()&feature.InMulti != 0}
}

// add plans the write's effect on one of its keys.
func (p *plan) add(c feature.Client, t target, op command.Op) {
	r := t.rule
	before, after := len(p.before), len(p.after)
	var changes bool
	if r.through != nil {
		// The client's earlier reads of the key must not see this write.
		c.Keys().Await(feature.KeyOf(t.key))
		changes = p.addReadThrough(c, t, op)
	} else {
		changes = p.addAside(c, t, op)
	}
	if !p.onOwn && (len(p.before) > before || len(p.after) > after) {
		p.onOwn = !r.allows(p.identity, mayVoid, p.original, resp.Command("DEL", store.Companion(t.key), string(t.key)), expire(t.key, 0, "NX"))
	}
	t.outdated = changes && r.through != nil || r.Recomputable && op == command.Delete
	p.targets = append(p.targets, t)
	if changes {
		p.addRelated(t, op)
	}
}

func (p *plan) rewrite(args [][]byte) { p.args, p.changed = args, true }

func (p *plan) ownIdentity() upstream.Identity {
	return p.set.redis.OwnIdentity(p.identity.DB, p.identity.Protocol)
}

// addArrival invalidates a key that MOVE or COPY creates in another database. A fill cannot overwrite that key, so doing this after the write is soon enough.
func (p *plan) addArrival(r *rule, key []byte) {
	p.elsewhere = append(p.elsewhere, func() error {
		commands := [][]byte{resp.Command("DEL", store.Companion(key))}
		if r.TTL > 0 {
			commands = append(commands, expire(key, r.EntryLife(), "NX"))
		}
		if r.through != nil {
			p.set.recovery.Journal.Note(r.DB, r.Rule, key)
		}
		defer r.forget(key)
		if _, err := p.set.db(r.DB).Do(commands...); err != nil {
			return err
		}
		return p.set.arrived(r, key)
	})
}

// expire returns the command that gives key a life, on a condition such as NX.
func expire(key []byte, life time.Duration, condition string) []byte {
	return resp.Command("PEXPIRE", string(key), resp.Millis(life), condition)
}
