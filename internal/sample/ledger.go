package sample

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// patience is how long after a miss a write still counts as its fill.
	patience = 10 * time.Second

	maxRecords = 8192
	// keptOfShape keys stand for their shape once the ledger is full: enough to learn it again.
	keptOfShape = 2 * manyKeys
	maxOutages  = 1 << 15
	// A key that is filled with NX and soon deleted so many times in a row is a lock that its users look at first.
	lockRounds = 3
)

// ledger keeps its counts by key, not by shape, so that what came before a shape was learned still counts for it.
type ledger struct {
	records map[key]*record
	outages map[key]*outage
	dropped bool // there were too many shapes to keep them all
}

type record struct {
	key
	Tally
	role Role

	expires int64   // in Unix seconds; 0 if unknown
	scale   float64 // of the observation that gave expires

	takenBy int // the seat of the last NX fill, until the key is deleted
	takenAt time.Time
	rounds  int
}

// outage is a time in which a key is missing.
type outage struct {
	began, lastMiss, filled time.Time
	seat                    int  // of the first reader
	repeated                bool // it has read again, as in GET, lock, GET
	ofHash                  bool
	overlapped              float64 // counts only if a fill comes
	owed                    float64 // readers that have yet to write
}

func newLedger() *ledger { return &ledger{records: map[key]*record{}, outages: map[key]*outage{}} }

func (l *ledger) add(e *event) {
	r := l.records[e.key]
	if r == nil {
		if len(l.records) == maxRecords {
			l.compact()
		}
		r = &record{key: e.key}
		l.records[e.key] = r
	}
	r.Observations++
	r.guarded[e.guard] = true
	switch weight := e.scale * e.repeats; e.kind {
	case marked:
		r.role = max(r.role, e.role)
	case hit:
		r.Reads += weight
	case queuedRead:
		r.QueuedReads += weight
	case miss:
		r.Reads += weight
		r.Misses += weight
		l.missed(r, e)
	case write:
		l.written(r, e)
	case removal:
		r.removed(e)
	}
	if e.ttl > 0 {
		r.noteTTL(e.ttl)
		r.expires, r.scale = e.at.Add(e.ttl).Unix(), e.scale
	}
}

func (l *ledger) missed(r *record, e *event) {
	o := l.outages[e.key]
	if o == nil {
		if len(l.outages) == maxOutages {
			return
		}
		o = &outage{}
		l.outages[e.key] = o
	}
	switch filled := !o.filled.IsZero(); {
	case filled && e.at.Before(o.filled): // The fill was sent while this read was on its way.
		r.Overlapped += e.scale * e.repeats
	case filled || e.at.Sub(o.began) > patience:
		*o = outage{began: e.at, seat: e.seat, ofHash: e.ofHash, owed: o.owed}
	case e.seat == o.seat && !o.repeated:
		o.repeated = true
	default:
		o.overlapped += e.scale * e.repeats
	}
	o.lastMiss = e.at
	o.owed += e.repeats
}

func (l *ledger) written(r *record, e *event) {
	o := l.outages[e.key]
	// Only .NET fills by script, and its entries are hashes.
	if o == nil || o.owed <= 0 || e.at.Sub(o.lastMiss) > patience || e.guard == byScript && !o.ofHash {
		if e.wellSeen {
			r.unasked += e.scale * e.repeats
			r.role = max(r.role, [...]Role{byNX: Lock, byScript: Stored}[e.guard])
		}
		return
	}
	o.owed--
	r.Fills += e.scale * e.repeats
	r.filledBy[e.guard] = true
	if e.guard == byNX {
		r.NXFills += e.scale * e.repeats
	}
	if !o.filled.IsZero() {
		return
	}
	o.filled = e.at
	r.Overlapped += o.overlapped
	r.FillTime.add(e.at.Sub(o.began), e.scale)
	if e.guard == byNX {
		if r.takenBy != 0 {
			r.rounds = 0
		}
		r.takenBy, r.takenAt = e.seat, e.at
	}
}

func (r *record) removed(e *event) {
	if r.takenBy != e.seat || e.at.Sub(r.takenAt) > patience {
		return
	}
	r.takenBy = 0
	r.released += e.scale * e.repeats
	if r.rounds++; r.rounds >= lockRounds {
		r.role = Lock
	}
}

func (l *ledger) expire(now time.Time) {
	maps.DeleteFunc(l.outages, func(_ key, o *outage) bool { return now.Sub(o.lastMiss) > patience })
}

// shapes learns from the ledger's keys and from more.
func (l *ledger) shapes(more ...string) shapes {
	all := make(shapes, len(l.records))
	for k := range l.records {
		all[k.name] = ""
	}
	for _, name := range more {
		all[name] = ""
	}
	all.learn()
	return all
}

// kin are keys of one database and shape that have shown one role.
type kin struct {
	db    int
	shape Shape
	role  Role
}

func (l *ledger) byKin() map[kin][]*record {
	shapes, groups := l.shapes(), map[kin][]*record{}
	for _, r := range l.records {
		k := kin{r.db, shapes[r.name], r.role}
		groups[k] = append(groups[k], r)
	}
	return groups
}

// compact frees half of the ledger or more. The keys that go leave their counts with one of their kin.
func (l *ledger) compact() {
	var kept [][]*record
	for _, group := range l.byKin() {
		if len(group) > keptOfShape {
			slices.SortFunc(group, func(a, b *record) int { return cmp.Compare(b.Observations, a.Observations) })
			heir := group[0]
			heir.ExpireTogether = max(heir.ExpireTogether, expireTogether(group))
			for _, r := range group[keptOfShape:] {
				heir.Add(&r.Tally)
			}
			group = group[:keptOfShape]
		}
		kept = append(kept, group)
	}
	// If whole shapes must go, those stay that a cache rule would harm, and then the busiest.
	slices.SortFunc(kept, func(a, b []*record) int {
		return cmp.Or(cmp.Compare(b[0].role, a[0].role), cmp.Compare(b[0].Observations, a[0].Observations))
	})
	clear(l.records)
	for _, group := range kept {
		if len(l.records)+len(group) > maxRecords/2 {
			l.dropped = true
			break
		}
		for _, r := range group {
			l.records[r.key] = r
		}
	}
}

// expireTogether returns the most keys that are due in one second. A few keys would say little once scaled, and give 0.
func expireTogether(records []*record) (most float64) {
	seen, scaled := map[int64]int{}, map[int64]float64{}
	for _, r := range records {
		if r.expires == 0 {
			continue
		}
		seen[r.expires]++
		if scaled[r.expires] += r.scale; seen[r.expires] >= manyKeys {
			most = max(most, scaled[r.expires])
		}
	}
	return most
}
