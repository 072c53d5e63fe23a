package main

func samplingSuite(l *lab) {
	var races []standings
	measure := func(t traffic) func(*lab) error {
		return func(l *lab) error {
			const off, on = "admin: off", "sampling"
			redis, sampling, err := l.startRelay("")
			if err != nil {
				return err
			}
			// The noise is a process of its own, as the sampling one is.
			var targets []target
			for _, name := range []string{off, noise} {
				p, err := l.launchProxy("off", inFrontOf(redis.Addr))
				if err != nil {
					return err
				}
				targets = append(targets, p.target(name))
			}
			if err := l.fill(redis.Addr, t); err != nil {
				return err
			}
			race, err := l.raceTraffic(manyRounds, t, append(targets, sampling.target(on))...)
			if err == nil {
				races = append(races, race)
				l.atLeast(l.name+": rate against `admin: off`", race.ratio(rate, on, off).median, 0.98, fraction)
			}
			return err
		}
	}
	l.workload("sampled GET", measure(usualTraffic("GET", 1)))
	l.workload("sampled GET, pipeline 16", measure(usualTraffic("GET", 16)))
	if len(races) > 0 {
		l.paragraph("The traffic sampler runs while the admin address is on. If `noise` is as far from 1 as `sampling` is, raise `--rounds`.")
		l.printRaces(races...)
	}
}
