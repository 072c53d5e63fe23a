package main

import "fmt"

const writePipeline = 16

// writes is one command under a rule, beside the same command sent directly.
type writes struct {
	verb     string // SET or DEL
	kind     ruleKind
	existing bool    // the keys are stored already; otherwise each command has a new key
	goal     float64 // the least ratio to direct; 0 for none
}

func writeSuite(l *lab) {
	l.describe("Clients send %d commands at a time. A SET has a TTL. Each command has a new key, unless it says that the key exists.", writePipeline)
	for _, w := range []writes{
		{verb: "SET", kind: barePrefix, goal: 0.5},
		{verb: "SET", kind: recomputable, goal: 0.3},
		{verb: "SET", kind: readThrough},
		{verb: "SET", kind: barePrefix, existing: true, goal: 0.5},
		{verb: "SET", kind: recomputable, existing: true, goal: 0.3},
		{verb: "DEL", kind: barePrefix},
		{verb: "DEL", kind: recomputable, goal: 0.3},
		{verb: "DEL", kind: readThrough},
	} {
		name := w.verb
		if w.existing {
			name += " of a key that exists"
		}
		l.workload(fmt.Sprintf("%s, %s", name, w.kind), w.measure)
	}
}

func (w writes) measure(l *lab) error {
	redis, p, err := l.startUnder(w.kind)
	if err != nil {
		return err
	}
	t := usualTraffic(w.verb, writePipeline)
	if w.verb == "SET" {
		t.command = append(t.command, t.value(), "EX", "600")
	}
	if w.existing {
		if err := l.fill(redis.Addr, t); err != nil {
			return err
		}
	} else {
		t.keys = distinctKeys
	}
	straight, proxied := l.benchmarking(directTo(redis), t), l.benchmarking(p.target(), t)
	if !w.existing {
		straight, proxied = l.flushing(redis, straight), l.flushing(redis, proxied)
	}
	race, err := l.race(straight, proxied)
	if err == nil && w.goal > 0 {
		l.atLeast("rate against direct", race.ratio(rate, cacheproxy, direct), w.goal, fraction)
	}
	return err
}
