package main

import (
	"slices"
	"testing"
)

func TestQuantile(t *testing.T) {
	values := []float64{40, 10, 30, 20}
	for q, want := range map[float64]float64{0: 10, 0.5: 25, 0.75: 32.5, 1: 40} {
		if got := quantile(values, q); got != want {
			t.Errorf("quantile %g is %g, not %g", q, got, want)
		}
	}
	if values[0] != 40 {
		t.Error("the values were reordered, which would unpair the rounds")
	}
}

func TestRatiosArePairedByRound(t *testing.T) {
	// The ratio of the medians would be 0.6.
	got := pairedRatio([]float64{90, 40, 60}, []float64{100, 50, 120})
	if want := (spread{median: 0.8, low: 0.5, high: 0.9}); got != want {
		t.Errorf("got %v, not %v", got, want)
	}
}

func TestEachSideTakesEachPlaceEquallyOften(t *testing.T) {
	const sides = 5
	var taken [sides][sides]int
	for round := range 2 * sides {
		for place, side := range order(sides, round) {
			taken[side][place]++
		}
	}
	for side, places := range taken {
		if places != [sides]int{2, 2, 2, 2, 2} {
			t.Errorf("side %d took the places %v times", side, places)
		}
	}
}

func TestTicks(t *testing.T) {
	for highest, want := range map[float64][]float64{
		1.12: {0, 0.2, 0.4, 0.6, 0.8, 1, 1.2},
		9500: {0, 2000, 4000, 6000, 8000, 10000},
		0:    {0, 0.2, 0.4, 0.6, 0.8, 1},
	} {
		if got := ticks(highest); !slices.Equal(got, want) {
			t.Errorf("up to %g: got %v", highest, got)
		}
	}
}
