package cache

import (
	"bytes"
	"slices"
	"strconv"
	"time"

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
	seat     int
	spec     *command.Spec
	original []byte // the client's command; valid until Handle returns
	inMulti  bool
	args     [][]byte // as they will be sent; valid until Handle returns
	changed  bool     // args are no longer the client's
	targets  []target
	outdated []outdated
	replaces []feature.Key // read-through keys that it deletes or overwrites

	// before and after go on the client's connection if it is allowed them, else on the proxy's own.
	before, after [][]byte
	onOwn         bool
	// guards run in one transaction with the write.
	guards    [][]byte
	unguarded bool // the client may not run them
	// elsewhere is more work for the proxy's own connection, once the write has run.
	elsewhere []func() (failure []byte)
	// finish, if set, makes the client's reply. It may block.
	finish  func(reply []byte, guards [][]byte) []byte
	refusal []byte
}

// target is a key under a rule that the write changes.
type target struct {
	rule *rule
	key  []byte
}

// outdated is a key whose write must be repeated as a delete, should Redis lose it.
type outdated struct {
	target
	probe    int // for a cache-aside key, the index in before of the command that reads its deadline
	deadline int64
}

func (s *ruleset) write(c feature.Client, cmd *feature.Command) bool {
	if cmd.Spec.Op() == command.GetValue && cmd.Spec.OpOn(cmd.Args, command.Updates) == command.GetValue {
		return s.getex(c, cmd)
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
			p.add(c, target{r, bytes.Clone(cmd.Args[at])}, op)
		}
	}
	if moved, ok := s.otherDatabase(cmd); ok {
		if p == nil {
			p = s.newPlan(c, cmd)
		}
		p.addArrival(moved)
	}
	if p == nil {
		return false
	}

	raw := cmd.Raw
	if p.changed {
		raw = resp.AppendCommand(nil, p.args...)
	}
	if p.refusal == nil && reads && !p.inMulti {
		p.refusal = s.preloadSources(c, cmd)
	}
	switch {
	case p.refusal != nil:
		c.Reply(p.refusal)
	case p.inMulti:
		p.queue(c, raw, s.sourcesOf(c, cmd))
	case p.onOwn || p.guards != nil || p.elsewhere != nil || p.finish != nil:
		c.Reply(p.runNow(c, raw))
	default:
		commands := slices.Concat(p.before, [][]byte{raw}, p.after)
		request := feature.Request{Raw: bytes.Join(commands, nil), Extra: len(commands) - 1, Hook: p, Writes: feature.AnyKey}
		if len(p.targets) == 1 {
			request.Writes = feature.KeyOf(p.targets[0].key)
		}
		c.Relay(request)
	}
	return true
}

func (s *ruleset) newPlan(c feature.Client, cmd *feature.Command) *plan {
	return &plan{set: s, identity: c.Identity(), seat: c.Seat(), spec: cmd.Spec, original: cmd.Raw, args: cmd.Args, inMulti: c.State()&feature.InMulti != 0}
}

func (p *plan) add(c feature.Client, t target, op command.Op) {
	r := t.rule
	p.targets = append(p.targets, t)
	before, after := len(p.before), len(p.after)
	var changes bool
	if r.readsThrough() {
		// The client's earlier reads of the key must not see this write.
		c.AwaitKey(feature.KeyOf(t.key))
		changes = p.addReadThrough(c, t, op)
	} else {
		changes = p.addAside(c, t, op)
	}
	if !p.onOwn && (len(p.before) > before || len(p.after) > after) {
		p.onOwn = !r.allows(p.identity, mayVoid, p.original, func() [][]byte {
			return [][]byte{resp.Command("DEL", companion(t.key), string(t.key)), resp.Command("PEXPIRE", string(t.key), "1")}
		})
	}
	switch {
	case changes && r.readsThrough():
		p.outdated = append(p.outdated, outdated{target: t})
	case op == command.Delete:
		p.probeDeadline(t)
	}
	if changes && len(r.AlsoInvalidate) > 0 {
		p.elsewhere = append(p.elsewhere, func() []byte { return p.set.invalidate(r.DB, p.set.config.Dependents(r.Rule, t.key)) })
	}
}

func (p *plan) rewrite(args [][]byte) { p.args, p.changed = args, true }

// Replied is the hook for a write that was pipelined between before and after.
func (p *plan) Replied(call feature.Call, replies []byte) []byte {
	all := resp.Split(replies)
	reply, clean := all[len(p.before)], p.clean(all)
	p.readDeadlines(all)
	if clean {
		if !resp.IsError(reply) {
			p.record()
		}
		p.written()
		return reply
	}
	reply = bytes.Clone(reply)
	p.set.tasks.Go(func() { call.Finish(p.conclude(reply, nil, p.repair)) })
	return nil
}

// clean reports whether before and after succeeded, given all the replies with theirs at the ends.
func (p *plan) clean(all [][]byte) bool {
	return resp.FirstError(all[:len(p.before)]) == nil && resp.FirstError(all[len(all)-len(p.after):]) == nil
}

// repair is for a write whose guards or companion commands failed, as when the
// client's rights have just changed. Deleting a cached value is always safe.
func (p *plan) repair() []byte {
	p.forgetRights()
	var commands [][]byte
	for _, t := range p.targets {
		if t.rule.readsThrough() {
			commands = append(commands, unlinkCommands(t.key)...)
		}
	}
	return p.set.run(p.identity.DB, append(commands, p.after...))
}

// readDeadlines takes replies that start with those to before.
func (p *plan) readDeadlines(replies [][]byte) {
	for i := range p.outdated {
		if o := &p.outdated[i]; !o.rule.readsThrough() {
			o.deadline, _ = resp.Int(replies[o.probe])
		}
	}
}

// record enters the write in the journal.
func (p *plan) record() {
	for _, o := range p.outdated {
		if o.rule.readsThrough() {
			p.set.journal.Note(o.rule.DB, o.rule.Rule, o.key)
		} else {
			p.set.journal.NoteValue(o.rule.Rule, o.key, o.deadline)
		}
	}
}

func (p *plan) runBefore() []byte {
	replies, failure := p.set.ask(p.identity.DB, p.before)
	p.readDeadlines(replies)
	return failure
}

func (p *plan) runAfter() []byte { return p.set.run(p.identity.DB, p.after) }

// conclude does what must be done between a write's reply and its acknowledgement, starting with rest.
func (p *plan) conclude(reply []byte, guards [][]byte, rest func() []byte) []byte {
	// A write that was turned down must cause nothing on the proxy's own credentials.
	lost := reply == nil || resp.IsOwnError(reply)
	if resp.IsError(reply) && !lost && !resp.HasCode(reply, "OOM") && (!p.spec.Is(command.Script) || resp.IsRefusal(reply)) {
		return reply
	}
	p.record()
	var failure []byte
	for _, work := range append([]func() []byte{rest}, p.elsewhere...) {
		if work != nil && failure == nil {
			failure = work()
		}
	}
	p.written()
	switch {
	case lost || resp.IsError(reply):
	case failure != nil:
		return resp.Errorf("the write was applied, but what it outdates may still be cached: %s", resp.Text(failure))
	case p.finish != nil:
		return p.finish(reply, guards)
	}
	return reply
}

// written updates what this proxy remembers of the keys.
func (p *plan) written() {
	for _, t := range p.targets {
		t.rule.written(t.key)
	}
}

func (r *rule) written(key []byte) {
	if copies := r.set.copies.Load(); copies != nil {
		copies.Drop(key)
	}
	if r.refreshBelow > 0 {
		r.set.due.forget(r, key)
	}
	if r.Hold > 0 {
		r.holds.wake(key)
	}
}

func (p *plan) queue(c feature.Client, raw []byte, reads sources) {
	if p.unguarded {
		refusal := p.set.acl.Check(p.identity, raw)
		if refusal == nil {
			refusal = errUnguarded
		}
		c.Reply(refusal)
		return
	}
	if failure := reads.replacedIn(c); failure != nil {
		c.Reply(failure)
		return
	}
	// What is queued on the client's connection could abort its transaction, so before and after never are.
	step := feature.Step{
		Raw:      raw,
		Guards:   p.guards,
		Replaces: p.replaces,
		Before:   p.runBefore,
		After:    func(reply []byte, guards [][]byte) []byte { return p.conclude(reply, guards, p.runAfter) },
	}
	if len(reads) > 0 {
		step.Load = func() []byte { return reads.load(p.seat, true) }
	}
	c.Queue(step)
}

// runNow runs a write while the client's later commands wait.
func (p *plan) runNow(c feature.Client, raw []byte) []byte {
	do, before, after := c.Do, p.before, p.after
	var rest func() []byte
	if p.onOwn || p.unguarded {
		if err := c.Settle(); err != nil {
			return resp.Error(err)
		}
		if refusal := p.set.acl.Check(p.identity, raw); refusal != nil {
			return refusal
		}
		if failure := p.runBefore(); failure != nil {
			return failure
		}
		before, after, rest = nil, nil, p.runAfter
	}
	if p.unguarded {
		// Redis has just allowed the client this very command. But what a script or SORT goes on to touch, it checks only as they run.
		if p.spec.HidesKeys() {
			return errUnguarded
		}
		do = p.doOnOwn
	}

	all := do(slices.Concat(before, p.guarded(raw), after)...)
	if before != nil {
		p.readDeadlines(all)
	}
	reply, guards, whole := p.unwrap(all[len(before) : len(all)-len(after)])
	if !whole || rest == nil && !p.clean(all) {
		rest = p.repair
	}
	if !whole && resp.HasCode(reply, "OOM") && p.spec.Is(command.Script) {
		// Out of memory, Redis 7.0 queues nothing at all. Nothing has run, and the script may only delete.
		reply = c.Do(raw)[0]
	}
	return p.conclude(reply, guards, rest)
}

func (p *plan) doOnOwn(commands ...[]byte) [][]byte {
	redis := p.set.redis
	return redis.Do(redis.OwnIdentity(p.identity.DB, p.identity.Protocol), commands...)
}

// run sends the proxy's own commands, and returns the first error reply.
func (s *ruleset) run(db int, commands [][]byte) (failure []byte) {
	_, failure = s.ask(db, commands)
	return failure
}

// ask is run that also returns the replies.
func (s *ruleset) ask(db int, commands [][]byte) (replies [][]byte, failure []byte) {
	if len(commands) == 0 {
		return nil, nil
	}
	replies = s.redis.Do(s.redis.OwnIdentity(db, 2), commands...)
	if failure = resp.FirstError(replies); failure != nil && !resp.IsOwnError(failure) {
		failure = resp.Errorf("Redis refused the proxy's own command: %s", resp.Text(failure))
	}
	return replies, failure
}

// otherDatabase returns the key that MOVE or COPY creates in another database, if a rule covers it there.
func (s *ruleset) otherDatabase(cmd *feature.Command) (target, bool) {
	db, key, ok := cmd.Spec.Arrival(cmd.Args)
	if !ok {
		return target{}, false
	}
	r := s.match(db, key)
	return target{r, bytes.Clone(key)}, r != nil
}

// addArrival invalidates a key that arrives from another database. No load can overwrite it, so afterwards is soon enough.
func (p *plan) addArrival(t target) {
	r := t.rule
	p.elsewhere = append(p.elsewhere, func() []byte {
		commands := [][]byte{resp.Command("DEL", companion(t.key))}
		if r.TTL > 0 {
			commands = append(commands, r.ensureTTL(t.key))
		}
		if r.readsThrough() {
			p.set.journal.Note(r.DB, r.Rule, t.key)
		}
		defer r.written(t.key)
		if failure := p.set.run(r.DB, commands); failure != nil {
			return failure
		}
		return p.set.invalidate(r.DB, p.set.config.Dependents(r.Rule, t.key))
	})
}

// ensureTTL returns the command that gives key the rule's TTL if it has none.
func (r *rule) ensureTTL(key []byte) []byte {
	return resp.Command("PEXPIRE", string(key), milliseconds(r.entryTTL()), "NX")
}

func milliseconds(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }
