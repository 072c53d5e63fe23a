package main

import (
	"fmt"
	"math"
	"slices"
)

// quantile interpolates between the two nearest values. Of no values it is NaN, which meets no goal.
func quantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	whole, part := math.Modf(q * float64(len(sorted)-1))
	below := int(whole)
	return sorted[below] + part*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
}

// spread is a median, with the lowest and the highest value.
type spread struct{ median, low, high float64 }

func spreadOf(values []float64) spread {
	return spread{quantile(values, 0.5), quantile(values, 0), quantile(values, 1)}
}

// once is the spread of a single measurement.
func once(value float64) spread { return spread{value, value, value} }

// pairedRatio divides round by round, so that a slow spell of the machine cancels out.
func pairedRatio(above, below []float64) spread {
	ratios := make([]float64, len(above))
	for round := range ratios {
		ratios[round] = above[round] / below[round]
	}
	return spreadOf(ratios)
}

func (s spread) in(format unit) string {
	if s.low == s.high {
		return format(s.median)
	}
	return fmt.Sprintf("%s (%s–%s)", format(s.median), format(s.low), format(s.high))
}

// order says in which order a round runs its sides. Every other round reverses the one before it,
// and each such pair starts one side later.
func order(sides, round int) []int {
	turns := make([]int, sides)
	for i := range turns {
		turns[i] = (i + round/2) % sides
	}
	if round%2 == 1 {
		slices.Reverse(turns)
	}
	return turns
}
