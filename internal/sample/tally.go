package sample

import (
	"math/bits"
	"time"
)

// Tally is what happened to some keys. Its counts are scaled up from the sample.
type Tally struct {
	Misses   float64
	Unfilled float64 // the misses, after the first, of keys that were never filled
	Fills    float64 // writes that answered a miss
	// Repeats counts the fills that another fill overtook. Each is a load that a rule would have saved.
	Repeats float64
	Wasted  LoadTimes // the time that the Repeats took
	Signs   [signs]float64
}

// Add adds other's counts to t.
func (t *Tally) Add(other *Tally) {
	t.Misses += other.Misses
	t.Unfilled += other.Unfilled
	t.Fills += other.Fills
	t.Repeats += other.Repeats
	for i, class := range other.Wasted {
		t.Wasted[i].add(class)
	}
	for sign, n := range other.Signs {
		t.Signs[sign] += n
	}
}

// LoadTimes is the time spent on loads, in classes by how long each took: under 1 ms, under 2, under 4 and so on.
type LoadTimes [16]loadClass

type loadClass struct{ spent, longest time.Duration }

func (c *loadClass) add(other loadClass) {
	c.spent, c.longest = c.spent+other.spent, max(c.longest, other.longest)
}

// Add counts a number of loads, each of which lasted for took.
func (l *LoadTimes) Add(took time.Duration, loads float64) {
	class := min(bits.Len64(uint64(took.Milliseconds())), len(l)-1)
	l[class].add(loadClass{time.Duration(loads * float64(took)), took})
}

// Total is all of the time.
func (l *LoadTimes) Total() (total time.Duration) {
	for _, class := range l {
		total += class.spent
	}
	return total
}

// Within returns a percentile of the load times, weighted by time: at least share of the total went to loads that took no longer than
// the result.
func (l *LoadTimes) Within(share float64) (longest time.Duration) {
	left := time.Duration(share * float64(l.Total()))
	for _, class := range l {
		longest = max(longest, class.longest)
		if left -= class.spent; left <= 0 {
			break
		}
	}
	return longest
}
