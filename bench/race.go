package main

import (
	"fmt"
	"slices"
)

const fewRounds, someRounds, manyRounds = 3, 7, 15

const (
	direct     = "direct"
	noise      = "noise" // the first side once more
	cacheproxy = "cacheproxy"
)

// target is where a load goes.
type target struct {
	name, addr string
	pid        int // of the process whose CPU time and memory are reported; 0 for none
}

func (t target) named(name string) target {
	t.name = name
	return t
}

// side is one party to a race.
type side struct {
	target
	run func() (sample, error)
}

// sample is one run. Times are in seconds, and memory in bytes.
type sample struct {
	requests, rate, p50, p99 float64
	cpu                      float64 // per request
	peak, kernel             float64 // since the process started
}

func rate(s sample) float64 { return s.rate }
func p50(s sample) float64  { return s.p50 }
func p99(s sample) float64  { return s.p99 }
func cpu(s sample) float64  { return s.cpu }

// standings hold each side's samples, round by round.
type standings struct {
	workload string
	sides    []string
	samples  map[string][]sample
}

// race runs every side once to warm it up, and then once in each round.
func (l *lab) race(usualRounds int, sides ...side) (standings, error) {
	result := standings{workload: l.name, samples: map[string][]sample{}}
	for _, s := range sides {
		if _, err := s.run(); err != nil {
			return result, fmt.Errorf("%s: %w", s.name, err)
		}
		result.sides = append(result.sides, s.name)
	}
	for round, rounds := 0, l.rounds(usualRounds); round < rounds; round++ {
		l.progress("  round %d of %d", round+1, rounds)
		for _, turn := range order(len(sides), round) {
			s := sides[turn]
			measured, err := s.measure()
			if err != nil {
				return result, fmt.Errorf("%s: %w", s.name, err)
			}
			result.samples[s.name] = append(result.samples[s.name], measured)
		}
	}
	return result, nil
}

// measure adds to a run what it cost the side's process.
func (s side) measure() (measured sample, err error) {
	if s.pid == 0 {
		return s.run()
	}
	used, err := rise(func() (float64, error) {
		total, err := cpuTime(s.pid)
		return total.Seconds(), err
	}, func() (err error) {
		measured, err = s.run()
		return err
	})
	if err != nil {
		return measured, err
	}
	measured.cpu = used / measured.requests
	if measured.kernel, err = kernelShare(s.pid); err != nil {
		return measured, err
	}
	_, measured.peak, err = memory(s.pid)
	return measured, err
}

func (s standings) has(side string) bool { return slices.Contains(s.sides, side) }

func (s standings) series(figure func(sample) float64, side string) (values []float64) {
	for _, measured := range s.samples[side] {
		values = append(values, figure(measured))
	}
	return values
}

func (s standings) median(figure func(sample) float64, side string) float64 {
	return median(s.series(figure, side))
}

func (s standings) ratio(figure func(sample) float64, above, below string) spread {
	return pairedRatio(s.series(figure, above), s.series(figure, below))
}

func (s standings) last(side string) sample { return s.samples[side][len(s.samples[side])-1] }

// printRaces sets each side against the first of its race.
func (r *report) printRaces(races ...standings) {
	var rows [][]string
	for _, race := range races {
		for i, side := range race.sides {
			row := []string{race.workload, side, count(race.median(rate, side)), "",
				seconds(race.median(p50, side)), seconds(race.median(p99, side)), seconds(race.median(cpu, side)),
				percent(race.last(side).kernel), megabytes(race.last(side).peak)}
			if i > 0 {
				row[0], row[3] = "", race.ratio(rate, side, race.sides[0]).String()
			}
			rows = append(rows, row)
		}
	}
	r.table([]string{"Workload", "Side", "Per second", "Ratio to the first", "p50", "p99", "CPU per request", "Of it in the kernel", "Peak memory"}, rows...)
}
