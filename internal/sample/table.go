package sample

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/shape"
)

const (
	// fillWindow is how long after a miss a write still counts as its fill.
	fillWindow = 10 * time.Second

	maxRecords = 8192
	// When the table is full, keptOfShape keys of each shape are kept, which is enough to learn the shape again.
	keptOfShape = 2 * shape.ManyKeys
	maxAbsences = 1 << 15
	// A key that is read, set with NX and soon deleted, lockRounds times in a row, is a lock and no cache.
	lockRounds = 3
	// Keys of one shape are sessions once they have been rewritten after a hit so often. One such write may be an update.
	sessionRewrites = 2
)

// keyTable counts by key and not by shape, so that traffic from before a shape was learned still counts for it.
type keyTable struct {
	records  map[key]*record
	absences map[key]*absence
	dropped  bool // there were too many shapes to keep them all
}

type record struct {
	key
	Tally
	role Role

	expires int64   // in Unix seconds; 0 if unknown
	scale   float64 // of the observation that gave expires

	hitAt time.Time // of the last hit, until a miss, a write or a delete

	takenBy int // the client that made the last NX fill, until the key is deleted
	takenAt time.Time
	rounds  int
}

// absence is the time from a miss on a key to its fill.
type absence struct {
	began, lastMiss, filled time.Time
	ofHash                  bool
	unfilled                float64 // readers that have missed and not yet written
}

func newKeyTable() *keyTable {
	return &keyTable{records: map[key]*record{}, absences: map[key]*absence{}}
}

func (t *keyTable) add(e *event) {
	r := t.records[e.key]
	if r == nil {
		if len(t.records) == maxRecords {
			t.compact()
		}
		r = &record{key: e.key}
		t.records[e.key] = r
	}
	r.Observations++
	r.writtenBy[e.mode] = true
	switch weight := e.scale * e.repeats; e.kind {
	case marked:
		r.role = max(r.role, e.role)
	case hit:
		r.Reads += weight
		r.hitAt = e.at
	case queuedRead:
		r.QueuedReads += weight
	case miss:
		r.Reads += weight
		r.Misses += weight
		r.hitAt = time.Time{}
		t.missed(e)
	case write:
		t.written(r, e)
	case expiry:
		r.noteRewrite(e)
	case removal:
		r.removed(e)
	}
	if e.kind >= write {
		r.hitAt = time.Time{}
	}
	if e.ttl > 0 {
		r.expiring += e.scale * e.repeats
		r.noteTTL(e.ttl)
		r.expires, r.scale = e.at.Add(e.ttl).Unix(), e.scale
	}
}

func (t *keyTable) missed(e *event) {
	a := t.absences[e.key]
	if a == nil {
		if len(t.absences) == maxAbsences {
			return
		}
		a = &absence{}
		t.absences[e.key] = a
	}
	// A miss from before the fill was on its way when the fill was sent, and belongs to the same absence.
	if filled := !a.filled.IsZero(); filled && !e.at.Before(a.filled) || !filled && e.at.Sub(a.began) > fillWindow {
		*a = absence{began: e.at, ofHash: e.ofHash, unfilled: a.unfilled}
	}
	a.lastMiss = e.at
	a.unfilled += e.repeats
}

func (t *keyTable) written(r *record, e *event) {
	a := t.absences[e.key]
	// Only .NET fills by script, and its entries are hashes.
	if a == nil || a.unfilled <= 0 || e.at.Sub(a.lastMiss) > fillWindow || e.mode == byScript && !a.ofHash {
		r.noteRewrite(e)
		if e.missesVisible {
			r.unprompted += e.scale * e.repeats
			r.role = max(r.role, [...]Role{byNX: Lock, byScript: Stored}[e.mode])
		}
		return
	}
	a.unfilled--
	r.Fills += e.scale * e.repeats
	r.filledBy[e.mode] = true
	if e.mode == byNX {
		r.NXFills += e.scale * e.repeats
	}
	if !a.filled.IsZero() {
		r.Overlapped += e.scale * e.repeats
		return
	}
	a.filled = e.at
	r.FillTime.add(e.at.Sub(a.began), e.scale)
	if e.mode == byNX {
		if r.takenBy != 0 {
			r.rounds = 0
		}
		r.takenBy, r.takenAt = e.client, e.at
	}
}

// noteRewrite counts a write that is no fill, if it follows a hit.
func (r *record) noteRewrite(e *event) {
	if e.mode == plainWrite && e.at.Sub(r.hitAt) <= fillWindow {
		r.rewrites += e.scale * e.repeats
	}
}

func (r *record) removed(e *event) {
	if r.takenBy != e.client || e.at.Sub(r.takenAt) > fillWindow {
		return
	}
	r.takenBy = 0
	r.released += e.scale * e.repeats
	r.rounds++
	if r.rounds >= lockRounds {
		r.role = Lock
	}
}

func (t *keyTable) expire(now time.Time) {
	maps.DeleteFunc(t.absences, func(_ key, a *absence) bool { return now.Sub(a.lastMiss) > fillWindow })
}

// shapes learns the shapes of the table's keys, together with more.
func (t *keyTable) shapes(more ...string) shape.Shapes {
	all := make(shape.Shapes, len(t.records))
	for k := range t.records {
		all[k.name] = ""
	}
	for _, name := range more {
		all[name] = ""
	}
	all.Learn()
	return all
}

// familyID is what the keys of a Family have in common.
type familyID struct {
	db    int
	shape shape.Shape
	role  Role
}

func (t *keyTable) byFamily() map[familyID][]*record {
	shapes, groups := t.shapes(), map[familyID][]*record{}
	for _, r := range t.records {
		k := familyID{r.db, shapes[r.name], r.role}
		groups[k] = append(groups[k], r)
	}
	// Sessions are told apart key by key, since Laravel gives them the very shape of its cache entries.
	for _, k := range slices.Collect(maps.Keys(groups)) {
		if k.role != Cache {
			continue
		}
		var sessions []*record
		rewrites := 0.0
		for _, r := range groups[k] {
			if r.oftenRewritten() {
				sessions, rewrites = append(sessions, r), rewrites+r.rewrites
			}
		}
		if rewrites < sessionRewrites {
			continue
		}
		groups[familyID{k.db, k.shape, Session}] = sessions
		if groups[k] = slices.DeleteFunc(groups[k], (*record).oftenRewritten); len(groups[k]) == 0 {
			delete(groups, k)
		}
	}
	return groups
}

// compact frees half of the table or more. The counts of a key that is dropped are added to another of its family.
func (t *keyTable) compact() {
	var kept [][]*record
	for _, group := range t.byFamily() {
		if len(group) > keptOfShape {
			slices.SortFunc(group, func(a, b *record) int { return cmp.Compare(b.Observations, a.Observations) })
			busiest := group[0]
			busiest.ExpireTogether = max(busiest.ExpireTogether, expireTogether(group))
			for _, r := range group[keptOfShape:] {
				busiest.Add(&r.Tally)
			}
			group = group[:keptOfShape]
		}
		kept = append(kept, group)
	}
	// If whole shapes must be dropped, those that a cache rule would harm are kept first, and then the busiest.
	slices.SortFunc(kept, func(a, b []*record) int {
		return cmp.Or(cmp.Compare(b[0].role, a[0].role), cmp.Compare(b[0].Observations, a[0].Observations))
	})
	clear(t.records)
	for _, group := range kept {
		if len(t.records)+len(group) > maxRecords/2 {
			t.dropped = true
			break
		}
		for _, r := range group {
			t.records[r.key] = r
		}
	}
}

// expireTogether returns the most keys that are due in one second. It ignores a second with only a few, which would be unreliable once scaled.
func expireTogether(records []*record) (most float64) {
	seen, scaled := map[int64]int{}, map[int64]float64{}
	for _, r := range records {
		if r.expires == 0 {
			continue
		}
		seen[r.expires]++
		if scaled[r.expires] += r.scale; seen[r.expires] >= shape.ManyKeys {
			most = max(most, scaled[r.expires])
		}
	}
	return most
}
