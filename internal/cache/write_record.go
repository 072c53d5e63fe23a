package cache

import (
	"bytes"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// fills is the cache-aside values of one write, each of which is entered in its key's record of outstanding nils.
type fills struct {
	all    []fill
	inline bool // their events follow the write on its connection, and are not left to the proxy's own
	atomic bool // in one transaction with it, so that nobody reads a value that is then dropped
}

type fill struct {
	key   []byte
	write *aside.Write
	event aside.Event // zero if there is none
	reply []byte      // to the event; nil until it has run

	probe           int // before[probe-1] reads the life that the key had; 0 if nothing does
	had             time.Duration
	given, jittered time.Duration
}

// keepsRecord reports whether the client or the proxy may keep a key's record. If only the proxy may, the plan moves to its connection.
func (p *plan) keepsRecord(t target) (asClient, ok bool) {
	rights := func() [][]byte { return aside.RecordRights(t.key) }
	if t.rule.allowsAll(p.identity, mayKeepRecord, p.original, rights) {
		return true, true
	}
	own := p.ownIdentity()
	ok = t.rule.allowsAll(&own, mayKeepRecord, p.original, rights)
	p.onOwn = p.onOwn || ok
	return false, ok
}

func (p *plan) addTaint(t target, write *aside.Write) {
	if !aside.KeepsRecords(t.rule.Rule) {
		return
	}
	if _, ok := p.keepsRecord(t); ok {
		taint := write.Taint()
		p.before, p.taints = append(p.before, taint), append(p.taints, taint)
	}
}

func (p *plan) addFill(c feature.Client, t target, f fill, effect aside.Effect) {
	records := aside.KeepsRecords(t.rule.Rule)
	if !records && f.jittered == f.given {
		return
	}
	asClient, ok := p.keepsRecord(t)
	if !ok {
		return
	}
	if effect == aside.Stores && !p.spec.IfAbsent(p.args) && countKeys(p.spec, p.args) == 1 {
		p.before = append(p.before, resp.Command("PTTL", string(t.key)))
		f.probe = len(p.before)
	}
	// A fill of a hash may take several commands, so dropping one would leave a fragment.
	droppable := effect == aside.Stores && p.spec.Type == command.String && p.spec.Option(p.args, "get") == 0 && p.spec.Name != "getset"
	event, mayDrop, ok := f.write.Fill(droppable)
	if ok && records {
		f.event = event
	}
	// In a client's transaction, a later command may count on the value.
	atomic := f.event.Name != "" && mayDrop && c.State() == 0 && (p.fills.atomic || p.fills.all == nil && p.inOneSlot())
	p.fills.atomic = p.fills.atomic || atomic
	p.unguarded = p.unguarded || atomic && !asClient
	p.fills.inline = !p.inMulti && (p.fills.atomic || asClient && (p.fills.inline || p.fills.all == nil))
	p.fills.all = append(p.fills.all, f)
}

func (p *plan) inOneSlot() bool {
	if !p.set.redis.Clustered() {
		return true
	}
	slot := -1
	for at := range p.spec.Keys(p.args) {
		if slot >= 0 && slot != command.Slot(p.args[at]) {
			return false
		}
		slot = command.Slot(p.args[at])
	}
	return true
}

// commands returns what goes right behind the write.
func (fs *fills) commands() (commands [][]byte) {
	for _, f := range fs.all {
		if fs.inline && f.event.Name != "" {
			commands = append(commands, f.event.Command())
		}
	}
	return commands
}

// take is given the replies to commands. An event that Redis did not run is left to the proxy's own connection.
func (fs *fills) take(replies [][]byte) {
	for i := range fs.all {
		if f := &fs.all[i]; fs.inline && f.event.Name != "" {
			if !resp.HasCode(replies[0], "NOSCRIPT") && !resp.IsRefusal(replies[0]) {
				f.reply = bytes.Clone(replies[0])
			}
			replies = replies[1:]
		}
	}
}

// readProbes takes replies that start with those to plan.before.
func (fs *fills) readProbes(replies [][]byte) {
	for i, f := range fs.all {
		if f.probe == 0 {
			continue
		}
		switch life, ok := resp.Int(replies[f.probe-1]); {
		case ok && life == -1:
			fs.all[i].had = command.LongestTTL
		case life > 0:
			fs.all[i].had = time.Duration(min(life, command.LongestTTL.Milliseconds())) * time.Millisecond
		}
	}
}

func (f fill) restoreTTL() []byte { return aside.RestoreTTL(f.key, f.had, f.given, f.jittered) }

func (f fill) isUnsent() bool { return f.event.Name != "" && f.reply == nil }

// settled reports whether finish has nothing to send.
func (fs *fills) settled() bool {
	return !slices.ContainsFunc(fs.all, func(f fill) bool { return f.isUnsent() || f.restoreTTL() != nil })
}

// finish is for a write that has run. Nothing here can fail it: the worst is what plain Redis would have done, or a jitter.
func (fs *fills) finish(db store.DB) {
	var events []aside.Event
	for _, f := range fs.all {
		if f.isUnsent() {
			events = append(events, f.event)
		}
	}
	replies := aside.RedisStore{DB: db}.Run(events...)
	for _, f := range fs.all {
		if f.isUnsent() {
			f.reply, replies = replies[0], replies[1:]
		}
		if restore := f.restoreTTL(); restore != nil {
			_, _ = db.Do(restore)
		}
		if f.reply != nil && !resp.IsError(f.reply) {
			f.write.Filled(f.reply, f.had > 0)
		}
	}
}
