package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	applicationPool = 20
	// A checkout starts this often, and fails if it gets no connection within checkoutPatience.
	checkoutEvery, checkoutPatience = 100 * time.Millisecond, 2 * time.Second
	callersOfAReport                = 3
)

func incidentSuite(l *lab) {
	queryTime := sized(l, 1500*time.Millisecond, 50*time.Millisecond)
	in := incident{
		reports: sized(l, 200, 20), calm: sized(l, 2*time.Second, checkoutEvery),
		query: fmt.Sprintf("SELECT version FROM items, pg_sleep(%g) WHERE id = :id", queryTime.Seconds()),
	}
	l.describe("An application has a pool of %d connections, and %d cached reports that each take %v. Redis is flushed, and %d callers ask for one report each at once. "+
		"Every %v a checkout needs the same pool, and fails if it gets no connection within %v. Each side has its own Redis and PostgreSQL, and they start %v apart.",
		applicationPool, in.reports, queryTime, callersOfAReport*in.reports, checkoutEvery, checkoutPatience, in.calm/2)
	l.workload("a flush", in.measure)
}

// incident is an application that caches slow reports. Its checkout shares a connection pool with the queries for those reports.
type incident struct {
	*lab
	reports int
	query   string
	calm    time.Duration // before the flush, and after the last report

	db      database
	redis   *testenv.Redis
	callers []*client
	pool    *semaphore.Weighted // first come, first served, as in most pools but database/sql's
}

// outcome is how one side fared.
type outcome struct {
	queries, failedReports float64
	lasted, checkoutDown   time.Duration
	checkouts              []point // how long each took, by when it began
	answered               []point // how many callers had their report
}

func (in *incident) measure(l *lab) error {
	in.lab = l
	ways := []struct {
		name, rule string
		protects   bool
	}{
		{"plain Redis", "", false},
		{"a bare prefix", rule("report:"), false},
		{"hold: 30s", rule("report:", "hold: 30s"), false},
		{"hold: 30s, max_loads: 16", rule("report:", "hold: 30s", "max_loads: 16"), true},
		{"read-through", rule("report:", loadedBy(in.query, "int")), true},
	}
	sides, outcomes := slices.Repeat([]incident{*in}, len(ways)), make([]outcome, len(ways))
	for i, way := range ways {
		if err := sides[i].setUp(way.rule); err != nil {
			return fmt.Errorf("%s: %w", way.name, err)
		}
	}
	// The queries only sleep, so the sides can share the machine. Their bursts must not coincide.
	var playing errgroup.Group
	for i := range sides {
		playing.Go(func() (err error) {
			outcomes[i], err = sides[i].play()
			return err
		})
		l.sleep(in.calm / 2)
	}
	if err := playing.Wait(); err != nil {
		return err
	}

	var legend []string
	var checkouts, answered [][]point
	for i, way := range ways {
		c := outcomes[i]
		legend, checkouts, answered = append(legend, way.name), append(checkouts, c.checkouts), append(answered, c.answered)
		l.row("Side | Queries | Checkout fails for | Reports that fail | The last report comes after",
			way.name, count(c.queries), c.checkoutDown.String(), count(c.failedReports), seconds(c.lasted.Seconds()))
		if way.protects {
			l.exactly(way.name+", queries", once(c.queries), float64(in.reports))
			l.exactly(way.name+", checkouts that fail", once(float64(c.checkoutDown/checkoutEvery)), 0)
			l.exactly(way.name+", reports that fail", once(c.failedReports), 0)
		}
	}
	return l.saveChart("incident", panelChart(fmt.Sprintf("Redis is flushed after %v", in.calm), legend,
		panel{fmt.Sprintf("A checkout's time, in ms. At %s it fails", count(float64(checkoutPatience.Milliseconds()))), checkouts},
		panel{"Callers who have their report", answered}))
}

// setUp starts the servers, with a proxy unless rule is empty, and caches every report.
func (in *incident) setUp(rule string) (err error) {
	in.pool = semaphore.NewWeighted(applicationPool)
	if in.db, err = in.startPostgres(applicationPool+1, items{first: 1, rows: in.reports}); err != nil {
		return err
	}
	if in.redis, err = in.startRedis(); err != nil {
		return err
	}
	addr := in.redis.Addr
	if rule != "" {
		p, err := in.startProxy(inFrontOf(addr) + source(in.db.URL) + rules(rule))
		if err != nil {
			return err
		}
		addr = p.addr
	}
	in.callers, err = in.dialMany(callersOfAReport*in.reports, addr)
	for id := 0; id < in.reports && err == nil; id++ {
		err = in.redis.Client().Set(in.ctx, "report:"+strconv.Itoa(id+1), 0, time.Hour).Err()
	}
	return err
}

func (in *incident) play() (c outcome, err error) {
	var mu sync.Mutex
	began := time.Now()
	c.answered = []point{{}, {at: in.calm.Seconds()}}
	call := func(i int, caller *client) error {
		id := i%in.reports + 1
		_, err := caller.cached("report:"+strconv.Itoa(id), func() (int64, error) { return in.ask(in.ctx, positional(in.query), id) })
		mu.Lock()
		defer mu.Unlock()
		if c.lasted = time.Since(began) - in.calm; errors.As(err, new(errorReply)) {
			c.failedReports++
			return nil
		}
		c.answered = append(c.answered, point{time.Since(began).Seconds(), c.answered[len(c.answered)-1].value + 1})
		return err
	}
	ctx, stop := context.WithCancel(in.ctx)
	var checkingOut sync.WaitGroup
	checkingOut.Go(func() { c.checkouts, c.checkoutDown = in.checkOut(ctx, began) })
	c.queries, err = rise(in.db.queries(in.ctx), func() error {
		in.sleep(in.calm)
		defer in.sleep(in.calm)
		return errors.Join(in.redis.Client().FlushAll(in.ctx).Err(), together(in.callers, call))
	})
	stop()
	checkingOut.Wait()
	return c, err
}

// ask runs a query on the application's pool. ctx limits only the wait for a connection.
func (in *incident) ask(ctx context.Context, query string, args ...any) (value int64, err error) {
	if err := in.pool.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer in.pool.Release(1)
	err = in.db.DB.QueryRowContext(in.ctx, query, args...).Scan(&value)
	return value, err
}

// checkOut starts checkouts until ctx ends, however long the earlier ones take.
func (in *incident) checkOut(ctx context.Context, began time.Time) (times []point, down time.Duration) {
	var mu sync.Mutex
	var running sync.WaitGroup
	// A ticker keeps the pace exact, so that each failed checkout stands for checkoutEvery of downtime.
	ticker := time.NewTicker(checkoutEvery)
	defer ticker.Stop()
	for ; ctx.Err() == nil; <-ticker.C {
		running.Go(func() {
			start := time.Now()
			ctx, cancel := context.WithTimeout(in.ctx, checkoutPatience)
			defer cancel()
			_, err := in.ask(ctx, "SELECT 1")
			mu.Lock()
			defer mu.Unlock()
			if times = append(times, point{start.Sub(began).Seconds(), 1000 * min(time.Since(start), checkoutPatience).Seconds()}); err != nil {
				down += checkoutEvery
			}
		})
	}
	running.Wait()
	slices.SortFunc(times, func(a, b point) int { return cmp.Compare(a.at, b.at) })
	return times, down
}
