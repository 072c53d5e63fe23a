package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/history"
)

const historyClients, historyKeys, historyWrites = 32, 16, 0.02

func invalidationSuite(l *lab) {
	var rows [][]string
	for _, c := range []historyCase{
		{name: "history, plain cache-aside", cacheAside: true},
		{name: "history, three proxies"},
		{name: "history, three proxies with local", local: time.Second},
	} {
		l.workload(c.name, func(l *lab) error {
			result, err := c.run(l)
			if err != nil {
				return err
			}
			rows = append(rows, []string{c.name, count(float64(result.Reads)), count(float64(result.Writes)), count(float64(result.Faults)),
				count(float64(result.Failures)), c.local.String(), count(float64(len(result.Stale))), seconds(result.Elapsed.Seconds())})
			if c.cacheAside {
				return nil
			}
			if l.exactly(c.name+": stale reads", float64(len(result.Stale)), 0); len(result.Stale) > 0 {
				return errors.New(result.Stale[0].String())
			}
			return nil
		})
	}
	if len(rows) > 0 {
		l.paragraph("%d clients work on %d keys. %g%% of the operations commit and then delete. A read is stale if it misses a write that was acknowledged "+
			"more than the allowance before it began. A fault kills a proxy, or cuts the connections to Redis or PostgreSQL.", historyClients, historyKeys, 100*historyWrites)
		l.table([]string{"Workload", "Reads", "Writes", "Faults", "Errors", "Allowance", "Stale reads", "Time"}, rows...)
	}
	l.workload("commit to fresh read", freshness)
	l.workload("one large transaction", largeTransaction)
}

type historyCase struct {
	name       string
	cacheAside bool
	local      time.Duration
}

func (c historyCase) run(l *lab) (history.Result, error) {
	db, err := l.startPostgres(historyClients+1, "")
	if err != nil {
		return history.Result{}, err
	}
	redis, err := l.startRedis()
	if err != nil {
		return history.Result{}, err
	}
	operations := sized(l, 1_000_000, 5000)
	w := history.Workload{
		DB: db.DB, CacheAside: c.cacheAside, Seed: 1, Operations: operations, Clients: historyClients, Keys: historyKeys,
		WriteShare: historyWrites, MaxLoadDelay: 2 * time.Millisecond, Allowance: c.local,
	}
	if c.cacheAside {
		w.Servers = []history.Server{{Addr: redis.Addr}}
		return w.Run(l.ctx)
	}

	config := inFrontOf(redis.Addr) + db.source() + history.Rule("db")
	if c.local > 0 {
		config += localSetting(c.local)
	}
	proxies, err := l.startProxies(config, config, config)
	if err != nil {
		return history.Result{}, err
	}
	for _, p := range proxies {
		w.Servers = append(w.Servers, history.Server{Addr: p.addr, Restart: func() (_ string, err error) {
			p.kill()
			if p, err = l.startProxy(config); err != nil {
				return "", err
			}
			return p.addr, nil
		}})
	}
	var cutErr error
	w.FaultEvery, w.Cuts = operations/sized(l, 50, 6), []func(){
		func() {
			cutErr = errors.Join(cutErr, redis.Client().ClientKillByFilter(l.ctx, "TYPE", "normal").Err(),
				redis.Client().ClientKillByFilter(l.ctx, "TYPE", "pubsub").Err())
		},
		func() {
			_, err := db.DB.ExecContext(l.ctx, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'cacheproxy'")
			cutErr = errors.Join(cutErr, err)
		},
	}
	result, err := w.Run(l.ctx)
	return result, errors.Join(err, cutErr)
}

// startFollower starts a proxy that follows the changes to a table of items.
func (l *lab) startFollower(items int) (*database, *proxy, error) {
	db, err := l.startPostgres(16, itemsTable(items))
	if err != nil {
		return nil, nil, err
	}
	_, p, err := l.startRelay(db.source() + itemRule("item:", "1h") + "    invalidate_on: [{source: db, table: items, key: \"item:<id>\"}]\n")
	if err != nil {
		return nil, nil, err
	}
	// A new follower clears the rule, which must not be taken for an invalidation.
	return db, p, l.await("the proxy to follow", func() error {
		clears, err := p.metric("cacheproxy_rule_clears_total")
		if err == nil && clears == 0 {
			err = errors.New("it has not cleared its rule")
		}
		return err
	})
}

func freshness(l *lab) error {
	// Each writer has a row, and time to wait for its fresh read before its next update.
	const interval = 100 * time.Millisecond
	writers, updatesEach := sized(l, 100, 10), sized(l, 100, 5)
	db, p, err := l.startFollower(writers)
	if err != nil {
		return err
	}
	clients, err := l.dialMany(writers, p.addr)
	if err != nil {
		return err
	}
	err = errors.Join(db.openAll(), together(clients, func(i int, c *client) error { return c.expect(0, "GET", "item:"+strconv.Itoa(i+1)) }))
	if err != nil {
		return err
	}
	delays, began := make([][]float64, writers), time.Now()
	err = together(clients, func(i int, c *client) error {
		for n := range updatesEach {
			l.sleep(time.Until(began.Add(interval * time.Duration(n*writers+i) / time.Duration(writers))))
			if _, err := db.DB.ExecContext(l.ctx, "UPDATE items SET version = $1 WHERE id = $2", n+1, i+1); err != nil {
				return err
			}
			delay, err := c.untilSeen("item:"+strconv.Itoa(i+1), int64(n+1), time.Millisecond)
			if err != nil {
				return err
			}
			delays[i] = append(delays[i], delay.Seconds())
		}
		return nil
	})
	if err != nil {
		return err
	}
	all := slices.Concat(delays...)
	l.paragraph("Cached rows are updated with no DEL, and read every millisecond from the commit until the answer is fresh.")
	l.table([]string{"Updates", "Per second", "p50", "p99", "Longest"},
		append([]string{count(float64(len(all))), count(float64(len(all)) / time.Since(began).Seconds())}, percentiles(all)...))
	l.under("Commit to fresh read, p99", quantile(all, 0.99), 0.050, seconds)
	return nil
}

func largeTransaction(l *lab) error {
	const probes = 100
	items := sized(l, 1_000_000, 10_000)
	db, p, err := l.startFollower(items)
	if err != nil {
		return err
	}
	c, err := l.dial(p.addr)
	if err != nil {
		return err
	}
	var rows [][]string
	var peaks []float64
	for round, changed := range []int{items / 10, items} {
		version := int64(round + 1)
		for n := range probes {
			if _, err := c.number("GET", "item:"+strconv.Itoa(changed-n*changed/probes)); err != nil {
				return err
			}
		}
		if _, err := db.DB.ExecContext(l.ctx, "UPDATE items SET version = $1 WHERE id <= $2", version, changed); err != nil {
			return err
		}
		committed := time.Now()
		for n := range probes {
			if _, err := c.untilSeen("item:"+strconv.Itoa(changed-n*changed/probes), version, 10*time.Millisecond); err != nil {
				return err
			}
		}
		took := time.Since(committed)
		_, peak, err := memory(p.pid())
		if err != nil {
			return err
		}
		rows, peaks = append(rows, []string{count(float64(changed)), seconds(took.Seconds()), megabytes(peak)}), append(peaks, peak)
	}
	l.table([]string{"Rows in one transaction", fmt.Sprintf("From the commit until %d cached rows across it are fresh", probes), "Peak memory"}, rows...)
	l.atMost("One large transaction: peak memory against a tenth of it", peaks[1]/peaks[0], 2, ratio)
	return nil
}
