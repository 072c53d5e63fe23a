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

	wantsProbe      bool
	probe           int // before[probe-1] reads the life that the key had; 0 if nothing does
	had             time.Duration
	given, jittered time.Duration
}

// keepsRecord reports whether the client or the proxy may keep a key's record.
func (p *plan) keepsRecord(t target) (asClient, ok bool) {
	if !aside.KeepsRecords(t.rule.Rule) {
		return false, false
	}
	rights := func() [][]byte { return aside.RecordRights(t.key) }
	if t.rule.allowsAll(p.identity, mayKeepRecord, p.original, rights) {
		return true, true
	}
	own := p.ownIdentity()
	return false, t.rule.allowsAll(&own, mayKeepRecord, p.original, rights)
}

func (p *plan) addTaint(t target, write *aside.Write) {
	if asClient, ok := p.keepsRecord(t); ok {
		taint := write.Taint()
		p.before, p.taints, p.onOwn = append(p.before, taint), append(p.taints, taint), p.onOwn || !asClient
	}
}

func (p *plan) addFill(c feature.Client, t target, f fill, effect aside.Effect) {
	f.wantsProbe = effect == aside.Stores && !p.spec.IfAbsent(p.args) && countKeys(p.spec, p.args) == 1
	// A fill of a hash may take several commands, so dropping one would leave a fragment. Under WATCH the writer has checked its value.
	droppable := effect == aside.Stores && p.spec.Type == command.String && p.spec.Option(p.args, "get") == 0 &&
		p.spec.Name != "getset" && c.State()&feature.Watching == 0
	if event := f.write.Fill(droppable); event.Name != "" {
		if asClient, ok := p.keepsRecord(t); ok {
			f.event = event
			p.placeEvent(c, f, asClient)
		}
	}
	p.fills.all = append(p.fills.all, f)
}

// placeEvent decides where the events of a write run, given one more. All of them go the same way.
func (p *plan) placeEvent(c feature.Client, f fill, asClient bool) {
	fs := &p.fills
	first := !slices.ContainsFunc(fs.all, fill.isUnsent)
	// In a client's transaction, a later command may count on the value. And to run a write as the proxy, the client's others must wait.
	if f.event.Terms.Drops && c.State() == 0 && (asClient || f.write.FollowsMiss()) && first && p.inOneSlot() {
		fs.atomic = true
	}
	if fs.atomic && !asClient {
		p.unguarded, p.onOwn = true, true
	}
	fs.inline = fs.atomic || !p.inMulti && asClient && (fs.inline || first)
}

// addProbe reads the life of the key that a write replaces, which tells a rewrite from a fill.
func (p *plan) addProbe(t target) {
	if len(p.fills.all) != 1 || !p.fills.all[0].wantsProbe {
		return
	}
	if probe := resp.Command("PTTL", string(t.key)); p.onOwn || t.rule.allows(p.identity, "PTTL", p.original, probe) {
		p.before = append(p.before, probe)
		p.fills.all[0].probe = len(p.before)
	}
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
		if !resp.IsError(f.reply) {
			f.write.Filled(f.reply, f.had > 0)
		}
	}
}
