// Package invalidate deletes cached keys, and deletes them again if Redis loses the deletes.
package invalidate

import (
	"maps"
	"sync"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// The journal has two generations of this size, and drops the older when the newer is full.
	generationBytes = 8 << 20
	// entryOverhead is roughly what an entry takes beside its key's bytes.
	entryOverhead = 96
)

// Journal remembers a proxy's recent invalidations in the order in which Redis acknowledged them. The zero value is empty.
type Journal struct {
	mu            sync.Mutex
	last          serial
	recent, older generation
	forgotten     map[string]serial // by rule: its latest invalidation that has no entry
}

// serial numbers the invalidations from 1.
type serial uint64

type entry struct {
	db  int
	key string
	// deadline, unless 0, is when the deleted value would have expired, in Unix milliseconds. Only that value may be deleted again.
	deadline int64
}

type generation struct {
	entries map[entry]serial
	rules   map[string]serial // the latest of each
	bytes   int
}

// Note records that a key may be deleted again, whatever it holds by then. rule is nil for a key under none.
func (j *Journal) Note(db int, rule *policy.Rule, key []byte) {
	j.note(rule, entry{db: db, key: string(key)})
}

// NoteValue records the delete of a key that may be put to another use, such as a lock.
// It is repeated only if the key expires at the same millisecond as the value that was deleted.
func (j *Journal) NoteValue(rule *policy.Rule, key []byte, deadline int64) {
	if deadline > 0 {
		j.note(rule, entry{rule.DB, string(key), deadline})
	}
}

// NoteFlush records that every key of a rule was deleted.
func (j *Journal) NoteFlush(rule *policy.Rule) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.last++
	j.forget(map[string]serial{rule.Name: j.last})
}

func (j *Journal) note(rule *policy.Rule, e entry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.recent.entries == nil || j.recent.bytes >= generationBytes {
		j.forget(j.older.rules)
		j.older, j.recent = j.recent, generation{entries: map[entry]serial{}, rules: map[string]serial{}}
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

func (j *Journal) forget(rules map[string]serial) {
	if j.forgotten == nil {
		j.forgotten = map[string]serial{}
	}
	for name, at := range rules {
		j.forgotten[name] = max(j.forgotten[name], at)
	}
}

func (j *Journal) latest() serial {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.last
}

// after returns the entries behind a serial by database, and the rules that had further invalidations behind it.
func (j *Journal) after(safe serial) (entries map[int][]entry, incomplete []string) {
	j.mu.Lock()
	generations := []map[entry]serial{j.older.entries, maps.Clone(j.recent.entries)}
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
