package aside

import (
	"bytes"
	"strings"
	"time"

	keyshape "github.com/cacheproxy/cacheproxy/internal/shape"
)

// A shape's tally is kept in spans, so that it covers the last hour to within one of them.
const spans, spanLength = 6, 10 * time.Minute

// Tally is what has become of the misses of some keys.
type Tally struct {
	Nils  int // misses that were left to the application to load
	Saved int // misses that another reader's load answered

	Fills    int // writes that answered a nil
	LoadTime time.Duration

	InVain     int           // held readers who got nil because the lease ended with no fill
	InVainTime time.Duration // that held readers waited before they got nil, for any reason

	// SlowestShared is the longest of the loads that outlasted hold while several readers wanted their key, or 0.
	SlowestShared time.Duration
}

// Add counts more into t.
func (t *Tally) Add(more Tally) {
	t.Nils += more.Nils
	t.Saved += more.Saved
	t.Fills += more.Fills
	t.LoadTime += more.LoadTime
	t.InVain += more.InVain
	t.InVainTime += more.InVainTime
	t.SlowestShared = max(t.SlowestShared, more.SlowestShared)
}

// EnoughHold returns a round hold that leaves a load a quarter more than it took.
func EnoughHold(load time.Duration) time.Duration {
	load = load * 5 / 4
	unit := time.Second
	if load < unit {
		unit = 100 * time.Millisecond
	}
	return (load + unit - 1).Truncate(unit)
}

// usage is what the status page shows of a shape. No decision about a read or a write depends on it.
type usage struct {
	example     []byte // the start of one of its keys
	severalKeys bool
	spans       [spans]struct {
		number int64
		Tally
	}
}

func spanOf(t time.Time) int64 { return t.UnixNano() / int64(spanLength) }

func (u *usage) add(key []byte, now time.Time, more Tally) {
	if key = key[:min(len(key), keyshape.MaxHashed)]; len(u.example) == 0 {
		u.example = append(u.example, key...)
	}
	u.severalKeys = u.severalKeys || !bytes.Equal(key, u.example)
	number := spanOf(now)
	span := &u.spans[uint64(number)%spans] //nolint:gosec // Only the remainder matters.
	if span.number != number {
		span.number, span.Tally = number, Tally{}
	}
	span.Add(more)
}

func (u *usage) lastHour(now time.Time) (sum Tally) {
	for _, span := range u.spans {
		if spanOf(now)-span.number < spans {
			sum.Add(span.Tally)
		}
	}
	return sum
}

// shapeName names the shape of a key whose rule has a prefix of prefix bytes.
// A key's last part may be a secret such as ABCD12, so its letters are shown only once several keys have shared them.
func shapeName(key []byte, severalKeys bool, prefix int) string {
	if last, isWord := lastPart(key); isWord || !severalKeys {
		return strings.TrimSuffix(keyshape.Name(key[:min(max(last, prefix), len(key))], prefix), "*") + "*"
	}
	return keyshape.Name(key, prefix)
}

func (r *Rule) count(shape uint64, key []byte, now time.Time, more Tally) {
	r.shapes.update(shape, func(s *knownShape) { s.usage.add(key, now, more) })
}

// Shapes returns the tally of each shape that has had a miss in the last hour, by its name.
func (r *Rule) Shapes() map[string]Tally {
	type used struct {
		example     []byte
		severalKeys bool
		tally       Tally
	}
	var all []used
	now := r.Now()
	r.shapes.mu.Lock()
	for _, s := range r.shapes.byID {
		if tally := s.usage.lastHour(now); tally != (Tally{}) {
			all = append(all, used{bytes.Clone(s.usage.example), s.usage.severalKeys, tally})
		}
	}
	r.shapes.mu.Unlock()

	byName := map[string]Tally{}
	for _, u := range all {
		name := shapeName(u.example, u.severalKeys, len(r.Prefix))
		u.tally.Add(byName[name])
		byName[name] = u.tally
	}
	return byName
}
