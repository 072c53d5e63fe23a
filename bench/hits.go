package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// startCached starts a Redis that has all of t's keys, and a proxy with n read-through rules.
// The last rule covers the keys, and has the further settings.
func (l *lab) startCached(t traffic, n int, settings ...string) (*testenv.Redis, *proxy, error) {
	db, err := l.emptySource()
	if err != nil {
		return nil, nil, err
	}
	load := loadedBy(itemQuery, "int")
	var list []string
	for i := range n - 1 {
		list = append(list, rule(strings.Replace(keyPrefix, ":", strconv.Itoa(i)+":", 1), load))
	}
	list = append(list, rule(keyPrefix, append(settings, load)...))
	redis, p, err := l.startRelay(db + rules(list...))
	if err != nil {
		return nil, nil, err
	}
	return redis, p, l.fill(redis.Addr, t)
}

// checkHits fails a workload unless the metric hits counted most commands, since it would have measured something else.
func checkHits(p *proxy, hits string) error {
	counted, hitsErr := p.counter(hits)()
	commands, err := p.counter("cacheproxy_commands_total")()
	if err = errors.Join(hitsErr, err); err == nil && counted < commands/2 {
		err = fmt.Errorf("%s counted only %.0f of %.0f commands", hits, counted, commands)
	}
	return err
}

func ruleHit(l *lab) error {
	t := usualTraffic("GET", 16)
	redis, p, err := l.startCached(t, sized(l, 1000, 10))
	if err != nil {
		return err
	}
	plain, err := l.startProxy(inFrontOf(redis.Addr))
	if err != nil {
		return err
	}
	plain.redisPid = redis.Pid()
	relay := plain.target().named("cacheproxy without rules")
	race, err := l.raceTraffic(t, relay, relay.named(noise), p.target())
	if err != nil {
		return err
	}
	l.atLeast("rate against the relay", race.ratio(rate, cacheproxy, relay.name), 0.95, fraction)
	return errors.Join(l.checkAllocations(p, t), checkHits(p, "cacheproxy_hits_total"))
}

func localHit(l *lab) error {
	t := usualTraffic("GET", 16)
	t.keys = sized(l, usualKeys, 100)
	redis, p, err := l.startCached(t, 1, "local: 10s")
	if err != nil {
		return err
	}
	if _, err := l.raceTraffic(t, directTo(redis), directTo(redis).named(noise), p.target()); err != nil {
		return err
	}
	return errors.Join(l.checkAllocations(p, t), checkHits(p, "cacheproxy_local_hits_total"))
}
