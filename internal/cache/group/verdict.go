package group

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// This file switches a rule's table of spellings off while its database says that the queries compare bytes.
//
// A migration can change that answer, and the proxies learn of it one by one. Until a proxy has learned, it stores keys with no entry, and
// its invalidations miss other spellings. So it clears the rule when it switches the table on. Two keys in Redis coordinate the proxies:
//
//     - The note has the verdict under which the keys were cached. A proxy that gets no answer from the database follows the note,
//       since with the table wrongly on it would delete every key that lacks an entry. The note changes only after a clear,
//       which also removes the keys of proxies that stopped before they had learned.
//     - The veto exists while any proxy is told that there are spellings. It outweighs the other proxies' answers.

const (
	bytesNote     = "bytes"
	spellingsNote = "spellings"

	// vetoLife outlasts a few rounds of questions, which can be slow.
	vetoLife = 6 * upkeepPause
	// The note changes only after roundsToFollow rounds, which gives the other proxies time to follow the new verdict.
	roundsToFollow = 2
)

// askPause is the time between two questions to a database. Tests shorten it.
var askPause = upkeepPause

// A Judge asks the databases about rules. One goroutine uses it.
type Judge interface {
	// ComparesBytes reports whether the rule's texts have no other spellings. After an error that is not known.
	ComparesBytes(ctx context.Context, rule *policy.Rule) (bool, error)
	Close()
}

// verdict is what this proxy knows of one table of spellings.
type verdict struct {
	note    string // the key, which is empty unless a database can tell
	byBytes atomic.Bool

	// These belong to keepAsking.
	owesClear bool // the table was switched on, and the rule has not been cleared since
	differing int  // the rounds in a row in which the note has had the other verdict
}

func (v *verdict) veto() string { return v.note + ":veto" }

// noteFor names a table's note, or returns "" if the rule has no query to ask about. The name depends on the queries, since the keys that
// an earlier query cached are replaced in any case.
func noteFor(t *table) string {
	triggers := t.rule.MadeOf()
	if triggers == nil {
		return ""
	}
	id := sha256.New()
	fmt.Fprintln(id, t.shards[0])
	for _, trigger := range triggers {
		fmt.Fprintf(id, "%q\n", trigger.Query.SQL)
	}
	return fmt.Sprintf("%sspellings:%.6x", command.ReservedPrefix, id.Sum(nil))
}

// inUse returns the tables that are not switched off.
func (d *database) inUse() []*table {
	return slices.DeleteFunc(slices.Clone(d.tables), func(t *table) bool { return t.byBytes.Load() })
}

func (d *database) judged() []*table {
	return slices.DeleteFunc(slices.Clone(d.tables), func(t *table) bool { return t.note == "" })
}

// recall reads the notes, once, and switches off the tables whose note says bytes. Call it before building a table or waiting for one.
func (d *database) recall() error {
	if d.recalled.Load() {
		return nil
	}
	tables := d.judged()
	var commands [][]byte
	for _, t := range tables {
		commands = append(commands, resp.Command("GET", t.note))
	}
	replies, err := d.Do(commands...)
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, t := range tables {
		if !d.recalled.Load() && string(resp.Text(replies[i])) == bytesNote {
			t.byBytes.Store(true)
		}
	}
	d.recalled.Store(true)
	return nil
}

// keepAsking calls asked after its first round.
func (d *database) keepAsking(ctx context.Context, judge Judge, clear func(context.Context, []*policy.Rule) error, asked func()) {
	defer judge.Close()
	d.Redis.AwaitCommands()
	asked = sync.OnceFunc(asked)
	for range wake.Every(ctx, askPause) {
		for _, t := range d.judged() {
			d.warn(ctx, d.review(ctx, t, judge, clear))
		}
		asked()
	}
}

// review asks about one table, switches it on or off, and clears the rule if the verdict has changed.
func (d *database) review(ctx context.Context, t *table, judge Judge, clear func(context.Context, []*policy.Rule) error) error {
	verdict, noted, err := d.consult(ctx, t, judge)
	if err != nil || verdict == "" {
		return err
	}
	byBytes := verdict == bytesNote
	if was := t.byBytes.Swap(byBytes); was && !byBytes {
		t.owesClear = true
	}
	if t.differing++; noted == "" || noted == verdict {
		t.differing = 0
	}
	settles := t.differing > roundsToFollow
	if settles || t.owesClear {
		d.log.Info("clearing a rule whose query may no longer compare texts as it did", "rule", t.rule.Name, "verdict", verdict)
		if err := clear(ctx, []*policy.Rule{t.rule}); err != nil {
			return err
		}
		t.owesClear = false
	}
	var commands [][]byte
	if settles || t.differing == 0 {
		commands = append(commands, resp.Command("EVAL", noteLua, "1", t.note, verdict, resp.Millis(shardLife)))
	}
	if byBytes { // This is done in every round, since another proxy may have built a shard that this one does not keep up.
		for _, shard := range t.shards {
			commands = append(commands, resp.Command("UNLINK", shard))
		}
	}
	_, err = d.Do(commands...)
	return err
}

// consult returns the verdict that this proxy is to go by, and that of the note. Either is empty if there is none.
func (d *database) consult(ctx context.Context, t *table, judge Judge) (verdict, noted string, err error) {
	if err := d.recall(); err != nil {
		return "", "", err
	}
	byBytes, askErr := judge.ComparesBytes(ctx, t.rule)
	commands := [][]byte{resp.Command("GET", t.note), resp.Command("GET", t.veto())}
	folds := askErr == nil && !byBytes
	if folds {
		commands = append(commands, resp.Command("EVAL", noteLua, "1", t.veto(), "", resp.Millis(vetoLife)))
	}
	replies, err := d.Do(commands...)
	if err != nil {
		return "", "", err
	}
	switch noted = string(resp.Text(replies[0])); {
	case folds || !resp.IsNull(replies[1]):
		return spellingsNote, noted, nil
	case askErr == nil:
		return bytesNote, noted, nil
	}
	return noted, noted, nil
}
