package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

// freshness updates cached rows, and times each from its commit to the first read that sees it.
func freshness(l *lab, start func(connections int, table items) (database, error)) error {
	// Each writer has its own row, and time to wait for its fresh read before its next update.
	const interval, connections = 100 * time.Millisecond, 16
	writers, updatesEach := sized(l, 100, 10), sized(l, 100, 5)
	db, err := start(connections, items{first: 1, rows: writers})
	if err != nil {
		return err
	}
	_, p, err := l.startRelay(patientSource(db.URL) + rules(rule("item:", loadedBy(itemQuery, "int"), "invalidate_on: auto")))
	if err != nil {
		return err
	}
	// A proxy clears the rule when it starts to follow the database, which must not be taken for an invalidation.
	err = l.await("the proxy to follow", func() error {
		clears, err := p.counter("cacheproxy_rule_clears_total")()
		if err == nil && clears == 0 {
			err = errors.New("it has not cleared its rule")
		}
		return err
	})
	if err != nil {
		return err
	}
	clients, err := l.dialMany(writers, p.addr)
	if err != nil {
		return err
	}
	err = together(clients, func(i int, c *client) error { return c.expect(0, "GET", "item:"+strconv.Itoa(i+1)) })
	if err != nil {
		return err
	}
	delays, began := make([][]float64, writers), time.Now()
	err = together(clients, func(i int, c *client) error {
		for n := range updatesEach {
			l.sleep(time.Until(began.Add(interval * time.Duration(n*writers+i) / time.Duration(writers))))
			if _, err := db.DB.ExecContext(l.ctx, fmt.Sprintf("UPDATE items SET version = %d WHERE id = %d", n+1, i+1)); err != nil {
				return err
			}
			delay, err := c.untilSeen("item:"+strconv.Itoa(i+1), int64(n+1))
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
	l.row("Workload | Updates | Per second | p50 | p99 | Longest", l.name, count(float64(len(all))), count(float64(len(all))/time.Since(began).Seconds()),
		seconds(quantile(all, 0.5)), seconds(quantile(all, 0.99)), seconds(quantile(all, 1)))
	l.under("p99", once(quantile(all, 0.99)), 0.050, seconds)
	return nil
}
