package main

import (
	"maps"
	"slices"
)

// relayed is a load that every proxy passes on to Redis.
type relayed struct {
	name string
	traffic
	// These goals are the least ratios of cacheproxy's rate to the others'. Zero means no goal.
	ofDirect, ofTwemproxy float64
}

func relaySuite(l *lab) {
	l.describe("The load is redis-benchmark's. On the Cluster, `direct` is `redis-benchmark --cluster`, whose connections each keep to one node, " +
		"while each pipeline through the proxy spans all three.")
	alone := usualTraffic("GET", 1)
	alone.clients = 1
	large := func(verb string) traffic {
		t := usualTraffic(verb, 1)
		t.size, t.keys = megabyte, 10
		return t
	}
	mget := usualTraffic("MGET", 1)
	mget.command = append(mget.command, slices.Repeat([]string{randomKey}, 99)...)
	for _, r := range []relayed{
		{name: "GET", traffic: usualTraffic("GET", 1), ofDirect: 0.9, ofTwemproxy: 1},
		{name: "SET", traffic: usualTraffic("SET", 1), ofDirect: 0.9, ofTwemproxy: 1},
		{name: "GET, pipeline 16", traffic: usualTraffic("GET", 16), ofDirect: 0.6, ofTwemproxy: 2.5},
		{name: "SET, pipeline 16", traffic: usualTraffic("SET", 16), ofDirect: 0.6, ofTwemproxy: 2.5},
		{name: "GET, 1 client", traffic: alone},
		{name: "GET, 1 MB", traffic: large("GET")},
		{name: "SET, 1 MB", traffic: large("SET")},
		{name: "MGET of 100", traffic: mget, ofDirect: 0.6},
	} {
		l.workload(r.name, r.measure)
	}
	l.workload("hit among 1,000 rules, pipeline 16", ruleHit)
	l.workload("local hit, pipeline 16", localHit)
	l.workload("GET on a Cluster of three, pipeline 16", clusterGets)
}

func (r relayed) measure(l *lab) error {
	redis := target{name: direct, addr: l.Redis}
	if l.Redis == "" {
		own, err := l.startRedis()
		if err != nil {
			return err
		}
		redis = directTo(own)
	}
	proxies, err := l.startPeers(redis.addr)
	if err != nil {
		return err
	}
	p, err := l.startProxy(inFrontOf(redis.addr))
	if err != nil {
		return err
	}
	targets := []target{redis, redis.named(noise)}
	for _, to := range append(proxies, p.target()) {
		to.redisPid = redis.redisPid
		targets = append(targets, to)
	}
	// A compared proxy may front a Redis of its own, so the keys are stored through it as well.
	stores := []string{redis.addr}
	for _, name := range slices.Sorted(maps.Keys(l.Compare)) {
		targets, stores = append(targets, target{name: name, addr: l.Compare[name]}), append(stores, l.Compare[name])
	}
	for _, addr := range stores {
		l.onClose(func() { l.deleteKeys(addr, r.traffic) })
		if err := l.fill(addr, r.traffic); err != nil {
			return err
		}
	}

	race, err := l.raceTraffic(r.traffic, targets...)
	if err != nil {
		return err
	}
	if r.ofDirect > 0 {
		l.atLeast("rate against direct", race.ratio(rate, cacheproxy, direct), r.ofDirect, fraction)
	}
	if r.ofTwemproxy == 0 {
		return nil
	}
	if race[twemproxy] != nil {
		l.atLeast("rate against twemproxy", race.ratio(rate, cacheproxy, twemproxy), r.ofTwemproxy, fraction)
		l.atMost("p99 against twemproxy", race.ratio(p99, cacheproxy, twemproxy), 1, fraction)
	}
	return l.checkAllocations(p, r.traffic)
}
