package main

func missSuite(l *lab) {
	l.describe("Redis is flushed before each turn. Read-through GETs random keys among %s rows, and only loads count. It is set against %d connections "+
		"that send the database `%s` as a prepared statement. Cache-aside GETs distinct absent keys under a bare prefix.", count(float64(coldRows(l))), crowd, itemQuery)
	for _, c := range []coldReads{
		{name: "integer key", pipeline: 1, goal: 0.9},
		{name: "integer key, pipeline 16", pipeline: 16, goal: 2},
		{name: "text key, pipeline 16", pipeline: 16, goal: 2, textKey: true},
		{name: "MariaDB, pipeline 16", pipeline: 16, mariaDB: true},
	} {
		l.workload("read-through, "+c.name, c.measure)
	}
	l.workload("cache-aside", func(l *lab) error { return asideMiss(l, 1, 0.6) })
	l.workload("cache-aside, pipeline 16", func(l *lab) error { return asideMiss(l, 16, 0.3) })
}

func asideMiss(l *lab, pipeline int, goal float64) error {
	redis, p, err := l.startUnder(barePrefix)
	if err != nil {
		return err
	}
	t := usualTraffic("GET", pipeline)
	t.keys = distinctKeys
	race, err := l.race(l.flushing(redis, l.benchmarking(directTo(redis), t)), l.flushing(redis, l.benchmarking(p.target(), t)))
	if err != nil {
		return err
	}
	l.atLeast("rate against direct", race.ratio(rate, cacheproxy, direct), goal, fraction)
	if pipeline > 1 {
		l.atMost("Redis's CPU time against direct", race.ratio(redisCPU, cacheproxy, direct), 6, ratio)
	}
	return nil
}
