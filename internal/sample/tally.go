package sample

import (
	"cmp"
	"time"
)

// Tally is what happened to some keys. Its counts are scaled up from the sample.
type Tally struct {
	Observations int // not scaled

	Reads, Misses float64
	QueuedReads   float64 // inside MULTI; they are not among Reads
	// Overlapped counts the misses that came between another reader's miss and its fill.
	Overlapped float64
	Fills      float64 // writes that answered a miss
	NXFills    float64
	FillTime   Durations // from the first miss to the first fill

	ShortestTTL, LongestTTL time.Duration // 0 if none was seen
	// ExpireTogether is the most keys that were due to expire in one second.
	ExpireTogether float64

	unasked  float64 // writes that no miss came before
	released float64 // NX fills that their own connection soon deleted
	// Which guards were used at all, and which to fill.
	guarded, filledBy [byScript + 1]bool
}

// Add counts other in.
func (t *Tally) Add(other *Tally) {
	t.Observations += other.Observations
	t.Reads += other.Reads
	t.Misses += other.Misses
	t.QueuedReads += other.QueuedReads
	t.Overlapped += other.Overlapped
	t.unasked += other.unasked
	t.Fills += other.Fills
	t.NXFills += other.NXFills
	t.released += other.released
	for i, n := range other.FillTime {
		t.FillTime[i] += n
	}
	t.noteTTL(other.ShortestTTL)
	t.noteTTL(other.LongestTTL)
	t.ExpireTogether = max(t.ExpireTogether, other.ExpireTogether)
	for g := range t.guarded {
		t.guarded[g] = t.guarded[g] || other.guarded[g]
		t.filledBy[g] = t.filledBy[g] || other.filledBy[g]
	}
}

func (t *Tally) noteTTL(ttl time.Duration) {
	if ttl > 0 {
		t.ShortestTTL, t.LongestTTL = min(cmp.Or(t.ShortestTTL, ttl), ttl), max(t.LongestTTL, ttl)
	}
}

// role judges keys of which none has shown a role by itself.
func (t *Tally) role() Role {
	switch {
	case t.guarded[byNX] && !t.filledBy[byNX], t.released > t.NXFills/2:
		return Lock
	case t.guarded[byScript] && !t.filledBy[byScript], t.unasked > 10*t.Fills && t.QueuedReads == 0:
		return Stored
	}
	return Cache
}

const ms = time.Millisecond

var bounds = [...]time.Duration{ms, 5 * ms, 10 * ms, 20 * ms, 50 * ms, 100 * ms, 200 * ms, 300 * ms, 500 * ms, 1000 * ms, 2000 * ms, 5000 * ms, patience}

// Durations is a histogram.
type Durations [len(bounds)]float64

func (d *Durations) add(took time.Duration, weight float64) {
	i := 0
	for i < len(bounds)-1 && took > bounds[i] {
		i++
	}
	d[i] += weight
}

// Within returns a round time that at least this share of the durations did not exceed.
func (d *Durations) Within(share float64) time.Duration {
	var total, sum float64
	for _, n := range d {
		total += n
	}
	for i, n := range d {
		if sum += n; sum >= share*total {
			return bounds[i]
		}
	}
	return patience
}
