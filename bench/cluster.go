package main

import (
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func clusterGets(l *lab) error {
	if _, err := findRedis(); err != nil {
		return err
	}
	cluster, err := testenv.StartCluster(false)
	if err != nil {
		return err
	}
	l.onClose(func() { _ = cluster.Close() })
	nodes := testenv.Addrs(cluster.Primaries)
	p, err := l.startProxy(fmt.Sprintf("redis: {cluster: {addrs: ['%s']}}\n", strings.Join(nodes, "', '")))
	if err != nil {
		return err
	}

	// With --cluster, redis-benchmark replaces {tag} so that each connection keeps to one node. It uses a thread
	// for each node by default, so the proxy's load gets three threads too.
	proxied, straight := usualTraffic("GET", 16), usualTraffic("GET", 16)
	proxied.flags = []string{"--threads", "3"}
	straight.flags, straight.keys = []string{"--threads", "3", "--cluster"}, 1
	straight.command = []string{"SET", keyPrefix + "{tag}:__rand_int__"}
	if _, err := l.benchmark(nodes[0], straight, 300_000); err != nil { // enough to reach any slot that it picks
		return err
	}
	// redis-benchmark uses one tag for each node or, in later versions, one for each slot. Both sides must read
	// about as many keys, since Redis is several times faster on a few that stay in the processor's cache.
	tags := 0
	for _, node := range cluster.Primaries {
		keys, err := node.Client().DBSize(l.ctx).Result()
		if err != nil {
			return err
		}
		tags += int(keys)
	}
	straight.keys = max(1, proxied.keys/tags)
	if _, err := l.benchmark(nodes[0], straight, 300_000); err != nil {
		return err
	}
	straight.command[0] = "GET"
	if err := l.fill(p.addr, proxied); err != nil {
		return err
	}

	hits := l.infoCounter("keyspace_hits", cluster.Primaries...)
	counted := func(to target, t traffic) side {
		return side{target: to, run: func() (sample, error) { return countHits(l, hits, to.addr, t) }}
	}
	to := target{name: direct, addr: nodes[0]}
	race, err := l.race(counted(to, straight), counted(to.named(noise), straight), counted(target{name: cacheproxy, addr: p.addr}, proxied))
	if err != nil {
		return err
	}
	missed, err := l.infoCounter("keyspace_misses", cluster.Primaries...)()
	found, foundErr := hits()
	// The proxy itself looks for the list of other proxies every few seconds. One key that is not stored would miss far more often.
	if err := errors.Join(err, foundErr); err != nil || missed > max(100, found/1e5) {
		return errors.Join(err, fmt.Errorf("%.0f reads found no key, and went uncounted", missed))
	}
	l.atLeast("rate against direct", race.ratio(rate, cacheproxy, direct), 0.5, fraction)
	return nil
}

// countHits starts an endless load, and has the shards count its hits for one turn. With threads, redis-benchmark cannot time a short run itself.
func countHits(l *lab, hits counter, addr string, t traffic) (sample, error) {
	program, err := findBenchmark()
	if err != nil {
		return sample{}, err
	}
	args, argsErr := t.arguments(addr, math.MaxInt32/2)
	before, err := hits()
	if err := errors.Join(argsErr, err); err != nil {
		return sample{}, err
	}
	load, err := l.start(program, args...)
	if err != nil {
		return sample{}, err
	}
	defer load.kill()
	err = l.await("the load to begin", func() error {
		now, err := hits()
		switch {
		case !load.running():
			return errExited
		case err == nil && now == before:
			return errors.New("no read has found its key")
		}
		return err
	})
	if err != nil {
		return sample{}, err
	}
	// Both readings take about as long, so the time is that from the start of one to the start of the other.
	began := time.Now()
	var elapsed time.Duration
	found, err := rise(hits, func() error {
		l.sleep(l.RunTime)
		if elapsed = time.Since(began); !load.running() {
			return errExited
		}
		return nil
	})
	return sample{requests: found, rate: found / elapsed.Seconds()}, err
}
