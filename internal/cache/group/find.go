package group

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// One command takes or returns this many entries, which keeps Redis busy for about a millisecond.
	pageSize = 500
	// pagesAtOnce is how many pages one round trip reads.
	pagesAtOnce = 256
	// If shards are still incomplete after maxBuilds builds, the keys are found by a scan.
	maxBuilds = 2
)

// Search is a request for the members of some groups, and the other spellings of some keys, in one database.
type Search struct {
	indexes *Indexes
	db      int
	sets    map[setID]*wanted
	spared  map[string]bool
}

type setID struct {
	table *table
	name  string
}

// wanted is the part of one set that a Search is for.
type wanted struct {
	setID
	starts     map[string]bool // the beginnings of the wanted keys; nil for a set of spellings
	from       string          // where its next page starts, or empty for the first
	unmarked   bool            // its shard had no mark
	incomplete bool            // its shard was not complete for one of the pages
}

// Search returns an empty Search.
func (s *Indexes) Search(db int) *Search { return &Search{indexes: s, db: db} }

// Spellings adds the other spellings of keys to the search. It returns their plain spellings, which have no entries, for the caller to delete.
func (q *Search) Spellings(keys [][]byte) (plain [][]byte) {
	d := q.indexes.databases[q.db]
	if d == nil {
		return nil
	}
	_ = d.recall() // Without the notes, every rule has its spellings.
	for _, key := range keys {
		rule := q.indexes.config.Match(q.db, key)
		if x := q.indexes.Of(rule); x.HasSpellings() {
			name, _ := x.spellings.setOf(string(key))
			if id := (setID{x.spellings, name}); q.sets[id] == nil {
				q.want(id)
				if name != string(key) && q.indexes.config.Match(q.db, []byte(name)) == rule {
					plain = append(plain, []byte(name))
				}
			}
			q.spared[string(key)] = true
		}
	}
	return slices.DeleteFunc(plain, func(key []byte) bool { return q.spared[string(key)] })
}

// Group asks for a group's members.
func (q *Search) Group(g policy.Group) {
	// A group that the configuration did not foresee is in a table with no shards.
	best := setID{table: &table{rule: g.Rule}}
	if x := q.indexes.Of(g.Rule); x != nil {
		for _, t := range x.tables {
			if t == x.spellings {
				continue
			}
			if name, ok := t.setOf(g.Start); ok && len(name) >= len(best.name) {
				best = setID{t, name}
			}
		}
	}
	w := q.want(best)
	if w.starts == nil {
		w.starts = map[string]bool{}
	}
	w.starts[q.normalize(g.Rule, g.Start)] = true
}

func (q *Search) want(id setID) *wanted {
	if q.sets == nil {
		q.sets, q.spared = map[setID]*wanted{}, map[string]bool{}
	}
	if q.sets[id] == nil {
		q.sets[id] = &wanted{setID: id}
	}
	return q.sets[id]
}

// normalize folds text if the rule can have spellings. It ignores the database's verdict, which may change during a search.
func (q *Search) normalize(rule *policy.Rule, text string) string {
	if x := q.indexes.Of(rule); x != nil && x.spellings != nil {
		return fold(text)
	}
	return text
}

// holds reports whether key is wanted. A page can also have keys of other sets with the same hash, and keys that were entered under another configuration.
func (q *Search) holds(w *wanted, key []byte) bool {
	if q.indexes.config.Match(q.db, key) != w.table.rule {
		return false
	}
	if w.starts == nil {
		name, _ := w.table.setOf(string(key))
		return name == w.name && !q.spared[string(key)]
	}
	text := q.normalize(w.table.rule, string(key))
	for start := range w.starts {
		if strings.HasPrefix(text, start) {
			return true
		}
	}
	return false
}

// Invalidate calls remove with the keys that it finds, and then removes their entries. remove must delete the keys and end their leases.
// If a shard is not complete, Invalidate waits for its build. For the spellings of a read-through rule it waits trustTime at most.
func (q *Search) Invalidate(ctx context.Context, remove func(keys [][]byte) error) error {
	if len(q.sets) == 0 {
		return nil
	}
	var vetted, spellings, groups, unindexed []*wanted
	for _, w := range q.sets {
		switch {
		case w.table.shards[0] == "":
			unindexed = append(unindexed, w)
		case w.table.vetted():
			vetted = append(vetted, w)
		case w.table.cut == bySpelling:
			spellings = append(spellings, w)
		default:
			groups = append(groups, w)
		}
	}
	d := q.indexes.databases[q.db]
	err := q.invalidateAll(ctx, d, spellings, remove)
	if acl.Refused(err) {
		// Spellings are on by default, so a proxy user with no right to the index must still be able to invalidate the named keys.
		d.warn(ctx, err)
		err = nil
	}
	return cmp.Or(err, q.invalidateVetted(ctx, d, vetted, remove), q.invalidateAll(ctx, d, groups, remove), q.throughScan(ctx, unindexed, remove))
}

func (q *Search) invalidateAll(ctx context.Context, d *database, todo []*wanted, remove func(keys [][]byte) error) error {
	for builds := 0; len(todo) > 0; builds++ {
		var err error
		if todo, err = q.throughIndex(d, todo, remove); err != nil {
			return err
		}
		if len(todo) == 0 || builds == maxBuilds {
			break
		}
		if err := d.awaitBuild(ctx); err != nil {
			return err
		}
	}
	return q.throughScan(ctx, todo, remove)
}

// throughIndex removes the keys that have entries, and returns the sets whose shards are not complete.
func (q *Search) throughIndex(d *database, todo []*wanted, remove func(keys [][]byte) error) (incomplete []*wanted, err error) {
	for _, w := range todo {
		w.from, w.incomplete = "", false
	}
	for len(todo) > 0 {
		batch := todo[:min(len(todo), pagesAtOnce)]
		todo = todo[len(batch):]
		shards, commands := make([]string, len(batch)), make([][]byte, len(batch))
		for i, w := range batch {
			shard, hash := w.table.locate(w.name)
			if w.from == "" {
				w.from = "[" + hash
			}
			// The key's length follows the hash, and a colon sorts behind every digit.
			shards[i], commands[i] = shard, resp.Command("EVAL", findLua, "1", shard, w.from, "("+hash+":", strconv.Itoa(pageSize))
		}
		asked := time.Now()
		replies, err := d.Do(commands...)
		if err != nil {
			return nil, err
		}

		var keys, removals [][]byte
		for i, w := range batch {
			answer := resp.Texts(replies[i])
			mark, entries := answer[0], answer[1:]
			d.sightings[shards[i]].note(mark, asked)
			if w.unmarked = mark == ""; mark != completeMark && !w.incomplete {
				w.incomplete, incomplete = true, append(incomplete, w)
			}
			if len(entries) == pageSize {
				w.from, todo = "("+entries[pageSize-1], append(todo, w)
			}
			var used []string
			for _, entry := range entries {
				if key, _, _ := parseEntry(entry); q.holds(w, key) {
					keys, used = append(keys, key), append(used, entry)
				}
			}
			// Under a rule with local copies the entries stay: another proxy that invalidates the same set now needs them to drop its own copies.
			if len(used) > 0 && w.table.rule.Local == 0 {
				removals = append(removals, removal(shards[i], used))
			}
		}
		if len(keys) == 0 {
			continue
		}
		if err := remove(keys); err != nil {
			return nil, err
		}
		_, _ = d.Do(removals...) // An entry that stays is pruned later.
	}
	return incomplete, nil
}

func removal(shard string, entries []string) []byte {
	return resp.Command(append([]string{"ZREM", shard}, entries...)...)
}

func (q *Search) throughScan(ctx context.Context, sets []*wanted, remove func(keys [][]byte) error) error {
	if len(sets) == 0 {
		return nil
	}
	// A scan holds one of the proxy's own connections, which loads need too.
	select {
	case q.indexes.scanning <- struct{}{}:
		defer func() { <-q.indexes.scanning }()
	case <-ctx.Done():
		return ctx.Err()
	}
	var tables []*table
	byID := map[setID]*wanted{}
	for _, w := range sets {
		if byID[w.setID] = w; !slices.Contains(tables, w.table) {
			tables = append(tables, w.table)
		}
	}
	return q.indexes.scan(ctx, q.db, tables, func(found []member) error {
		var keys [][]byte
		for _, m := range found {
			if slices.ContainsFunc(tables, func(t *table) bool {
				if t.rule != m.rule {
					return false
				}
				name, ok := t.setOf(string(m.key))
				w := byID[setID{t, name}]
				return ok && w != nil && q.holds(w, m.key)
			}) {
				keys = append(keys, m.key)
			}
		}
		return remove(keys)
	})
}
