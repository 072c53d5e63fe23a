package main

import (
	"fmt"
	"slices"
	"strconv"
	"time"
)

const (
	groupSize  = 20
	groupRules = `rules:
  - {prefix: "cat:", params: "<cat:int>:page:<page:int>"}
  - {prefix: "product:", params: "<cat:int>", also_invalidate: ["cat:<cat>:page:*"]}
`
)

func groupSuite(l *lab) {
	l.workload("group of 20", groupAmongOthers)
	l.workload("mixed-case tokens, cold reads", func(l *lab) error { return mixedCaseTokens(l, "GET", 1) })
	l.workload("mixed-case tokens, DEL, pipeline 16", func(l *lab) error { return mixedCaseTokens(l, "DEL", 16) })
}

// catalogue is a proxy on a Redis that holds the pages of other categories than 0.
type catalogue struct {
	client      *client
	build       time.Duration
	entryBytes  float64
	full, empty []float64 // seconds for each invalidation
}

// storePages has a command for each of a category's pages answered.
func storePages(c *client, category int) error {
	for page := range groupSize {
		c.queue("SET", fmt.Sprintf("cat:%d:page:%d", category, page), "page", "EX", "3600")
	}
	_, err := c.exchange(groupSize)
	return err
}

// startCatalogue stores the other keys before the proxy starts, so that it has to build its index.
func (l *lab) startCatalogue(others int) (*catalogue, error) {
	redis, err := l.startRedis()
	if err != nil {
		return nil, err
	}
	direct, err := l.dial(redis.Addr)
	for category := 1; category <= others/groupSize && err == nil; category++ {
		err = storePages(direct, category)
	}
	if err != nil {
		return nil, err
	}
	s := &catalogue{}
	s.entryBytes, err = rise(l.infoCounter("used_memory", redis), func() error {
		began := time.Now()
		p, err := l.startProxy(inFrontOf(redis.Addr) + groupRules)
		if err != nil {
			return err
		}
		if s.client, err = l.dial(p.addr); err == nil {
			err = s.client.expect(0, "DEL", "product:0")
		}
		s.build = time.Since(began)
		return err
	})
	s.entryBytes /= float64(others)
	return s, err
}

// measure invalidates category 0 with its pages, and then without.
func (s *catalogue) measure() error {
	if err := storePages(s.client, 0); err != nil {
		return err
	}
	for _, times := range []*[]float64{&s.full, &s.empty} {
		began := time.Now()
		if err := s.client.expect(0, "DEL", "product:0"); err != nil {
			return err
		}
		*times = append(*times, time.Since(began).Seconds())
	}
	exists := []string{"EXISTS", "cat:1:page:0"} // Only this one is to be there.
	for page := range groupSize {
		exists = append(exists, "cat:0:page:"+strconv.Itoa(page))
	}
	return s.client.expect(1, exists...)
}

func groupAmongOthers(l *lab) error {
	sizes := []int{sized(l, 10_000, 100), sized(l, 1_000_000, 10_000)}
	var catalogues []*catalogue
	for _, others := range sizes {
		s, err := l.startCatalogue(others)
		if err != nil {
			return err
		}
		catalogues = append(catalogues, s)
	}
	rounds := sized(l, 1000, 20)
	for round := range rounds {
		for _, turn := range order(len(catalogues), round) {
			if err := catalogues[turn].measure(); err != nil {
				return err
			}
		}
	}
	var rows [][]string
	for i, s := range catalogues {
		rows = append(rows, slices.Concat([]string{count(float64(sizes[i]))}, percentiles(s.full),
			[]string{seconds(median(s.empty)), seconds(s.build.Seconds()), count(s.entryBytes)}))
	}
	l.paragraph("A DEL whose `also_invalidate` is a group of %d keys, %s times. The other keys are in other groups of the same rule, and were there before the proxy.",
		groupSize, count(float64(rounds)))
	l.table([]string{"Other keys", "p50", "p99", "Longest", "An empty group, p50", "From start to a built index", "Index bytes for each key"}, rows...)
	l.atMost(l.name+": time among 100 times the keys", median(catalogues[1].full)/median(catalogues[0].full), 2, ratio)
	l.atMost(l.name+": the same for an empty group", median(catalogues[1].empty)/median(catalogues[0].empty), 2, ratio)
	return nil
}

// mixedCaseTokens shows what keys that have no other spellings pay for being watched for them.
func mixedCaseTokens(l *lab, verb string, pipeline int) error {
	db, err := l.startPostgres(2, itemsTable(1))
	if err != nil {
		return err
	}
	rule := db.source() + "  - prefix: \"" + keyPrefix + "\"\n    params: \"<token:text>\"\n    ttl: 1h\n" +
		"    load: {source: db, as: raw, query: \"SELECT version FROM items WHERE :token <> ''\"}\n"
	redis, p, err := l.startRelay(rule)
	if err != nil {
		return err
	}
	exact, err := l.startProxy(inFrontOf(redis.Addr) + rule + "    exact_keys: true\n")
	if err != nil {
		return err
	}
	t, spent := usualTraffic(verb, pipeline), l.newCosts(redis, db)
	t.keys, t.command = distinctKeys, []string{verb, keyPrefix + "Xk__rand_int__"}
	race, err := l.race(someRounds, spent.of(l.benchmarking(exact.target("exact_keys"), t), true), spent.of(l.benchmarking(p.target("by default"), t), true))
	if err != nil {
		return err
	}
	l.paragraph("%s of distinct keys that hold a capital letter, under a read-through rule with a `text` parameter.", verb)
	l.printRaces(race)
	spent.print()
	return nil
}
