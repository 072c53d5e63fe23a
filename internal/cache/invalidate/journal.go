package invalidate

import (
	"maps"
	"sync"

	"github.com/cacheproxy/cacheproxy/internal/rollback"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// The journal has two generations of this size, and drops the older when the newer is full. So it remembers the last 80,000 or so keys.
	generationBytes = 8 << 20
	// entryOverhead is roughly what an entry takes beside its key's bytes.
	entryOverhead = 96
)

// Journal remembers a proxy's recent invalidations in the order in which Redis acknowledged them.
type Journal struct {
	mu            sync.Mutex
	last          rollback.Serial
	recent, older generation
	forgotten     map[string]rollback.Serial // by rule: its latest invalidation that has no entry
}

type entry struct {
	db    int
	key   string
	use   use
	group string // if the entry is a group, its rule's name; key is then what its members start with
}

// use is what the configuration says of a key.
type use uint8

const (
	unruled    use = iota
	undeclared     // under a rule that leaves open whether it is a cache
	declared       // under a read-through or recomputable rule, so it may be deleted at any time
)

func useUnder(rule *policy.Rule) use {
	switch {
	case rule == nil:
		return unruled
	case rule.Kind == policy.ReadThrough || rule.Recomputable:
		return declared
	}
	return undeclared
}

type generation struct {
	entries map[entry]rollback.Serial
	rules   map[string]rollback.Serial // the latest of each
	bytes   int
}

// NoteFlush records that every key of a rule was deleted.
func (j *Journal) NoteFlush(rule *policy.Rule) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.last++
	j.forget(map[string]rollback.Serial{rule.Name: j.last})
}

// Note records that a key which was declared a cache has been written or deleted. rule is nil for a key under none.
func (j *Journal) Note(db int, rule *policy.Rule, key []byte) {
	j.note(rule, entry{db: db, key: string(key), use: useUnder(rule)})
}

// noteGroup records the group itself. Its members are recorded too, but a Redis that goes back may bring back others.
func (j *Journal) noteGroup(g policy.Group) {
	j.note(g.Rule, entry{db: g.Rule.DB, key: g.Start, group: g.Rule.Name})
}

func (j *Journal) note(rule *policy.Rule, e entry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.recent.entries == nil || j.recent.bytes >= generationBytes {
		j.forget(j.older.rules)
		j.older, j.recent = j.recent, generation{entries: map[entry]rollback.Serial{}, rules: map[string]rollback.Serial{}}
	}
	j.last++
	before := len(j.recent.entries)
	j.recent.entries[e] = j.last
	if len(j.recent.entries) > before {
		j.recent.bytes += len(e.key) + entryOverhead
	}
	if rule != nil {
		j.recent.rules[rule.Name] = j.last
	}
}

func (j *Journal) forget(rules map[string]rollback.Serial) {
	for name, at := range rules {
		j.forgotten[name] = max(j.forgotten[name], at)
	}
}

func (j *Journal) latest() rollback.Serial {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.last
}

// after returns, by database, the entries that are later than safe. incomplete names the rules that have had later invalidations which the journal has forgotten.
func (j *Journal) after(safe rollback.Serial) (entries map[int][]entry, incomplete []string) {
	j.mu.Lock()
	generations := []map[entry]rollback.Serial{j.older.entries, maps.Clone(j.recent.entries)}
	for name, at := range j.forgotten {
		if at > safe {
			incomplete = append(incomplete, name)
		}
	}
	j.mu.Unlock()

	entries = map[int][]entry{}
	for _, generation := range generations {
		for e, at := range generation {
			if at > safe {
				entries[e.db] = append(entries[e.db], e)
			}
		}
	}
	return entries, incomplete
}
