package sample

import (
	"cmp"
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/shape"
)

const (
	maxRecords = 8192
	// When the table is full, keptOfShape keys of each shape are kept, which is enough to learn the shape again.
	keptOfShape = 2 * shape.ManyKeys
)

// keyTable holds the counts of each sampled key. They are grouped by shape only for a report, so that traffic from before a shape was
// learned still counts for that shape.
type keyTable struct {
	records  map[key]*record
	absences absences
	dropped  bool // a miss or a family of keys was left out for lack of room
}

type record struct {
	key
	Tally
	observations int
	justHit      bool // the last thing seen of the key was a hit
}

func newKeyTable() *keyTable {
	return &keyTable{records: map[key]*record{}, absences: absences{byKey: map[key]*absence{}}}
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
	weight := e.scale * e.repeats
	switch e.kind {
	case marked:
		r.Signs[e.sign] += weight
	case miss:
		if r.Misses > 0 && r.Fills == 0 {
			r.Unfilled += weight
		}
		r.Misses += weight
		if !t.absences.missed(e) {
			t.dropped = true
		}
	case write:
		t.written(r, e, weight)
	case expiry:
		if r.justHit {
			r.Signs[Renewal] += weight
		}
	}
	r.observations++
	r.justHit = e.kind == hit
}

func (t *keyTable) written(r *record, e *event, weight float64) {
	f, isFill := t.absences.written(e)
	if isFill {
		if r.Fills == 0 {
			r.Unfilled = 0
		}
		r.Fills += weight
	} else if e.unaskedIsSign {
		r.Signs[UnaskedWrite] += weight
	}
	if f.repeated {
		r.Repeats += weight
		r.Wasted.Add(f.took, weight)
	}
}

// shapes learns the shapes of the table's keys and of the keys in more.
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
}

func (t *keyTable) byFamily() map[familyID][]*record {
	shapes, families := t.shapes(), map[familyID][]*record{}
	for _, r := range t.records {
		id := familyID{r.db, shapes[r.name]}
		families[id] = append(families[id], r)
	}
	return families
}

// compact frees half of the table or more. The counts of a key that is dropped are added to another of its family.
func (t *keyTable) compact() {
	busiestFirst := func(a, b *record) int { return cmp.Compare(b.observations, a.observations) }
	families := slices.Collect(maps.Values(t.byFamily()))
	for i, family := range families {
		slices.SortFunc(family, busiestFirst)
		families[i] = family[:min(len(family), keptOfShape)]
		for _, r := range family[len(families[i]):] {
			family[0].Add(&r.Tally)
			family[0].observations += r.observations
		}
	}
	slices.SortFunc(families, func(a, b []*record) int { return busiestFirst(a[0], b[0]) })
	clear(t.records)
	for _, family := range families {
		if len(t.records)+len(family) > maxRecords/2 {
			t.dropped = true
			break
		}
		for _, r := range family {
			t.records[r.key] = r
		}
	}
}
