package main

import "fmt"

const (
	direct     = "direct"
	noise      = "noise" // the first side once more
	cacheproxy = "cacheproxy"
)

// target is where a load goes.
type target struct {
	name, addr         string
	proxyPid, redisPid int // the processes whose CPU time is reported; 0 for none
}

func (t target) named(name string) target {
	t.name = name
	return t
}

// side is one party to a race.
type side struct {
	target
	run     func() (sample, error)
	prepare func() error // unless nil, comes before each run and is not measured
}

// sample is one run. Times are in seconds, and 0 if they were not taken.
type sample struct {
	requests, rate, p99 float64
	proxyCPU, redisCPU  float64 // per request
}

// figure picks one number from a sample.
type figure func(sample) float64

func rate(s sample) float64     { return s.rate }
func p99(s sample) float64      { return s.p99 }
func proxyCPU(s sample) float64 { return s.proxyCPU }
func redisCPU(s sample) float64 { return s.redisCPU }

// standings hold each side's samples, round by round.
type standings map[string][]sample

// race runs every side once to warm it up, and then once in each round. It reports each side against the first.
func (l *lab) race(sides ...side) (standings, error) {
	result := standings{}
	for round := range 1 + l.Rounds {
		for _, turn := range order(len(sides), round) {
			s := sides[turn]
			measured, err := s.measure()
			if err != nil {
				return nil, fmt.Errorf("%s: %w", s.name, err)
			}
			if round > 0 {
				result[s.name] = append(result[s.name], measured)
			}
		}
	}
	for i, s := range sides {
		workload, share := l.name, ""
		if i > 0 {
			workload, share = "", result.ratio(rate, s.name, sides[0].name).in(ratio)
		}
		l.row("Workload | Side | Per second | Ratio to the first | p99 | The proxy's CPU per request | Redis's",
			workload, s.name, result.of(rate, s.name).in(count), share,
			result.of(p99, s.name).in(seconds), result.of(proxyCPU, s.name).in(seconds), result.of(redisCPU, s.name).in(seconds))
	}
	return result, nil
}

// measure runs the side once, and adds the CPU time that the run cost its processes.
func (s side) measure() (measured sample, err error) {
	if s.prepare != nil {
		if err := s.prepare(); err != nil {
			return measured, err
		}
	}
	var inRedis float64
	inProxy, err := rise(cpuSeconds(s.proxyPid), func() (err error) {
		inRedis, err = rise(cpuSeconds(s.redisPid), func() (err error) {
			measured, err = s.run()
			return err
		})
		return err
	})
	if s.proxyPid != 0 {
		measured.proxyCPU = inProxy / measured.requests
	}
	if s.redisPid != 0 {
		measured.redisCPU = inRedis / measured.requests
	}
	return measured, err
}

func (s standings) series(pick figure, side string) (values []float64) {
	for _, measured := range s[side] {
		values = append(values, pick(measured))
	}
	return values
}

func (s standings) of(pick figure, side string) spread { return spreadOf(s.series(pick, side)) }

func (s standings) ratio(pick figure, above, below string) spread {
	return pairedRatio(s.series(pick, above), s.series(pick, below))
}
