package sample

import (
	"cmp"
	"slices"
	"time"
)

// Tally is what happened to some keys. Its counts are scaled up from the sample.
type Tally struct {
	Observations int // not scaled

	Reads, Misses float64
	QueuedReads   float64 // inside MULTI; they are not among Reads
	// Overlapped counts the misses that came between another's miss and its fill, and were filled too. Each was a needless load.
	// A miss with no fill of its own does not count: it may be one caller reading twice.
	Overlapped float64
	Fills      float64 // writes that answered a miss
	NXFills    float64
	FillTime   Durations // from the first miss to the first fill

	ShortestTTL, LongestTTL time.Duration // 0 if none was seen
	// ExpireTogether is the most keys that were due to expire in one second.
	ExpireTogether float64

	expiring   float64 // writes that set a TTL
	rewrites   float64 // writes and renewals that came soon after a hit
	unprompted float64 // writes that no miss came before
	released   float64 // NX fills that their own connection soon deleted
	// These say which write modes were seen at all, and which in a fill.
	writtenBy, filledBy [byScript + 1]bool
}

// Add adds other's counts to t.
func (t *Tally) Add(other *Tally) {
	t.Observations += other.Observations
	t.Reads += other.Reads
	t.Misses += other.Misses
	t.QueuedReads += other.QueuedReads
	t.Overlapped += other.Overlapped
	t.expiring += other.expiring
	t.rewrites += other.rewrites
	t.unprompted += other.unprompted
	t.Fills += other.Fills
	t.NXFills += other.NXFills
	t.released += other.released
	for i, n := range other.FillTime {
		t.FillTime[i] += n
	}
	t.noteTTL(other.ShortestTTL)
	t.noteTTL(other.LongestTTL)
	t.ExpireTogether = max(t.ExpireTogether, other.ExpireTogether)
	for mode := range t.writtenBy {
		t.writtenBy[mode] = t.writtenBy[mode] || other.writtenBy[mode]
		t.filledBy[mode] = t.filledBy[mode] || other.filledBy[mode]
	}
}

func (t *Tally) noteTTL(ttl time.Duration) {
	if ttl > 0 {
		t.ShortestTTL, t.LongestTTL = min(cmp.Or(t.ShortestTTL, ttl), ttl), max(t.LongestTTL, ttl)
	}
}

// oftenRewritten reports whether a quarter of the hits or more were followed by a write.
func (t *Tally) oftenRewritten() bool { return t.rewrites > 0 && 4*t.rewrites >= t.Reads-t.Misses }

// A wave is waveKeys keys or more that are due in one second, and waveFactor times as many as in an average second.
const (
	waveKeys, waveFactor = 50, 10
	// The average is taken over shortestWatch at least, or a wave just after the start would be the average.
	shortestWatch = 20 * time.Second
)

// ExpiresInWaves reports whether far more keys were due in one second than in others, over the time watched.
func (t *Tally) ExpiresInWaves(watched time.Duration) bool {
	return t.ExpireTogether >= max(waveKeys, waveFactor*t.expiring/max(watched, shortestWatch).Seconds())
}

// role infers a role from the counts, for keys of which none has shown one by itself.
func (t *Tally) role() Role {
	switch {
	case t.writtenBy[byNX] && !t.filledBy[byNX], t.released > t.NXFills/2:
		return Lock
	case t.writtenBy[byScript] && !t.filledBy[byScript], t.unprompted > 10*t.Fills && t.QueuedReads == 0:
		return Stored
	}
	return Cache
}

const ms = time.Millisecond

var bounds = [...]time.Duration{ms, 5 * ms, 10 * ms, 20 * ms, 50 * ms, 100 * ms, 200 * ms, 300 * ms, 500 * ms, 1000 * ms, 2000 * ms, 5000 * ms, fillWindow}

// Durations is a histogram.
type Durations [len(bounds)]float64

func (d *Durations) add(took time.Duration, weight float64) {
	i, _ := slices.BinarySearch(bounds[:len(bounds)-1], took)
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
	return fillWindow
}
