package main

import (
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	keyPrefix = "cpbench:"
	// randomKey starts with 1 because the random part is padded with zeros, which no int parameter fits.
	randomKey = keyPrefix + "1__rand_int__"
	firstID   = 1_000_000_000_000 // the lowest number in a randomKey
	usualKeys = 10_000
	usualSize = 100
	// distinctKeys is so many that a run almost never draws a key twice.
	distinctKeys = 2_000_000_000
)

// key is the one that randomKey becomes for n.
func key(n int) string { return keyPrefix + strconv.Itoa(firstID+n) }

// traffic is a load that redis-benchmark makes.
type traffic struct {
	command           []string // a SET with only a key is given a value of size bytes
	clients, pipeline int
	keys, size        int
	flags             []string
}

// usualTraffic is one command on a random key.
func usualTraffic(verb string, pipeline int) traffic {
	return traffic{command: []string{verb, randomKey}, clients: crowd, pipeline: pipeline, keys: usualKeys, size: usualSize}
}

func (t traffic) value() string { return strings.Repeat("x", t.size) }

// fill stores every key, so that each read finds one.
func (s *scope) fill(addr string, t traffic) error {
	value := t.value()
	return s.eachKey(addr, t, func(c *client, key string) { c.queue("SET", key, value) })
}

// deleteKeys undoes fill, also after Ctrl-C, since the Redis may not be the benchmark's own.
func (l *lab) deleteKeys(addr string, t traffic) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	if err := (&scope{ctx: ctx}).eachKey(addr, t, func(c *client, key string) { c.queue("DEL", key) }); err != nil {
		l.progress("  keys under %s may be left at %s: %v", keyPrefix, addr, err)
	}
}

func (s *scope) eachKey(addr string, t traffic, queue func(c *client, key string)) error {
	c, err := s.dial(addr)
	for first := 0; first < t.keys && err == nil; first += 100 {
		batch := min(100, t.keys-first)
		for n := range batch {
			queue(c, key(first+n))
		}
		_, err = c.exchange(batch)
	}
	return err
}

func findBenchmark() (string, error) { return find("redis-benchmark", "redis-tools") }

func (t traffic) arguments(addr string, requests int) ([]string, error) {
	host, port, err := net.SplitHostPort(addr)
	args := []string{"-h", host, "-p", port, "--csv", "-n", strconv.Itoa(requests),
		"-c", strconv.Itoa(t.clients), "-P", strconv.Itoa(t.pipeline), "-r", strconv.Itoa(t.keys)}
	if t.command[0] == "SET" && len(t.command) == 2 {
		args = append(args, "-x")
	}
	return slices.Concat(args, t.flags, t.command), err
}

// benchmark runs on one thread, since with more redis-benchmark's clock moves in steps of 250 ms.
// It fails at the first error that a server answers.
func (l *lab) benchmark(addr string, t traffic, requests int) (sample, error) {
	program, err := findBenchmark()
	if err != nil {
		return sample{}, err
	}
	args, err := t.arguments(addr, requests)
	if err != nil {
		return sample{}, err
	}
	cmd := command(l.ctx, program, args...)
	cmd.Stdin = strings.NewReader(t.value())
	text, err := output(cmd)
	if err != nil {
		return sample{}, err
	}
	measured, err := parseBenchmark(text)
	measured.requests = float64(requests)
	return measured, err
}

// parseBenchmark reads the last line from its end. Warnings come before it, such as that a proxy
// has refused CONFIG GET, and its first field is the command, with no quote escaped.
func parseBenchmark(text string) (sample, error) {
	text = strings.TrimSpace(text)
	fields := strings.Split(text[strings.LastIndexByte(text, '\n')+1:], `","`)
	var figures [7]float64 // the rate; then in ms the mean, minimum, p50, p95, p99 and maximum
	if len(fields) <= len(figures) {
		return sample{}, fmt.Errorf("redis-benchmark gave no result: %s", lastLines(text))
	}
	for i, field := range fields[len(fields)-len(figures):] {
		var err error
		if figures[i], err = strconv.ParseFloat(strings.TrimSuffix(field, `"`), 64); err != nil {
			return sample{}, fmt.Errorf("redis-benchmark's result: %w", err)
		}
	}
	return sample{rate: figures[0], p99: figures[5] / 1000}, nil
}

// calibrate grows a run until it is long enough to time, and returns the requests that fill a turn.
func (l *lab) calibrate(addr string, t traffic) (int, error) {
	// A whole number of pipelines for each client, as redis-benchmark sends no less.
	unit := t.clients * t.pipeline
	for units := max(1, 50/unit); ; {
		measured, err := l.benchmark(addr, t, units*unit)
		if err != nil {
			return 0, err
		}
		// A run of under a millisecond has an infinite rate.
		wanted := int(math.Ceil(min(measured.rate*l.RunTime.Seconds()/float64(unit), float64(100*units))))
		if wanted <= 3*units {
			return max(1, wanted) * unit, nil
		}
		units = (wanted + 1) / 2
	}
}

// benchmarking is a side whose first run, the warm-up, finds how many requests fill a turn.
func (l *lab) benchmarking(to target, t traffic) side {
	requests := 0
	return side{target: to, run: func() (_ sample, err error) {
		if requests == 0 {
			requests, err = l.calibrate(to.addr, t)
			return sample{}, err
		}
		return l.benchmark(to.addr, t, requests)
	}}
}

func (l *lab) raceTraffic(t traffic, targets ...target) (standings, error) {
	var sides []side
	for _, to := range targets {
		sides = append(sides, l.benchmarking(to, t))
	}
	return l.race(sides...)
}

// checkAllocations sets the goal of no allocation per command. It subtracts a short run from a
// long one, which leaves out what connecting allocates. Reading the metrics allocates too, and
// unevenly: by a few thousand, or tens of thousands with 1,000 rules. The long run makes that
// small beside the bound, which one allocation for each pipeline of 16 would exceed.
func (l *lab) checkAllocations(p *proxy, t traffic) error {
	short, long := t.clients*t.pipeline, sized(l, 200_000, 1000)*t.pipeline
	var allocations [2]float64
	for i, requests := range []int{short, short + long} {
		var err error
		allocations[i], err = rise(p.counter("go_memstats_mallocs_total"), func() error {
			_, err := l.benchmark(p.addr, t, requests)
			return err
		})
		if err != nil {
			return err
		}
	}
	l.under("allocations per command", once((allocations[1]-allocations[0])/float64(long)), 0.05, fraction)
	return nil
}
