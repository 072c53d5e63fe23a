package main

import "fmt"

const baseline = "baseline"

// baselineSuite compares the CPU time of two builds, and so runs only with --baseline.
func baselineSuite(l *lab) {
	if l.Baseline == "" {
		return
	}
	l.describe("Each turn has a new process, since two processes of one build differ by a few percent for as long as they run.")
	for _, c := range []struct{ name, prefix string }{{"relayed GET", "other:"}, {"GET under a rule", keyPrefix}} {
		for _, pipeline := range []int{1, 16} {
			l.workload(fmt.Sprintf("%s, pipeline %d", c.name, pipeline), func(l *lab) error {
				return l.raceBuilds(rules(rule(c.prefix)), usualTraffic("GET", pipeline))
			})
		}
	}
}

func (l *lab) raceBuilds(config string, t traffic) error {
	redis, err := l.startRedis()
	if err != nil {
		return err
	}
	if err := l.fill(redis.Addr, t); err != nil {
		return err
	}
	requests, err := l.calibrate(redis.Addr, t)
	if err != nil {
		return err
	}
	build := func(name, binary string) side {
		return side{target: target{name: name}, run: func() (sample, error) {
			turn := l.child(l.ctx)
			defer turn.close()
			p, err := turn.startBuild(binary, inFrontOf(redis.Addr)+config)
			if err != nil {
				return sample{}, err
			}
			load := side{target: p.target(), run: func() (sample, error) { return turn.benchmark(p.addr, t, requests) }}
			// The first run grows the buffers and settles the traffic sampler.
			if _, err := load.run(); err != nil {
				return sample{}, err
			}
			return load.measure()
		}}
	}
	race, err := l.race(build(baseline, l.Baseline), build(noise, l.Baseline), build(cacheproxy, l.Binary))
	if err != nil {
		return err
	}
	l.row("CPU per request, against the baseline | Noise | cacheproxy",
		l.name, race.ratio(proxyCPU, noise, baseline).in(ratio), race.ratio(proxyCPU, cacheproxy, baseline).in(ratio))
	return nil
}
