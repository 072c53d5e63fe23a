package main

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	accountsPerScale = 100_000
	accountRule      = `  - prefix: "account:"
    params: "<aid:int>"
    ttl: 1h
    load:
      source: db
      query: SELECT aid, bid, abalance, filler FROM pgbench_accounts WHERE aid = :aid
`
	accountBatch = "      batch_query: SELECT aid, bid, abalance, filler FROM pgbench_accounts WHERE aid IN (:aid)\n"
)

var pgbenchRate = regexp.MustCompile(`(?m)^tps = ([0-9.]+)`)

func tableSuite(l *lab) { l.workload("read through a table", readTable) }

func readTable(l *lab) error {
	pgbench, err := find("pgbench", "postgresql")
	if err != nil {
		return err
	}
	db, err := l.startPostgres(1, "")
	if err != nil {
		return err
	}
	scale := sized(l, 10, 1)
	if _, err := output(command(l.ctx, pgbench, "-i", "-q", "-s", strconv.Itoa(scale), db.URL)); err != nil {
		return err
	}
	// A count and not a time, which connecting alone can use up.
	text, err := output(command(l.ctx, pgbench, "-n", "-S", "-M", "prepared", "-c", strconv.Itoa(crowd), "-t", strconv.Itoa(sized(l, 2000, 20)), db.URL))
	if err != nil {
		return err
	}
	plainRate, err := parsePgbench(text)
	if err != nil {
		return err
	}
	rows := [][]string{{"PostgreSQL alone, by `pgbench -S -M prepared`", "", count(plainRate), "", "", "", ""}}

	for _, way := range []struct {
		name, rule     string
		pipeline, rows int
	}{
		{"One GET at a time", accountRule, 1, sized(l, accountsPerScale, 800)},
		{"Pipeline 16, with `batch_query`", accountRule + accountBatch, 16, sized(l, scale*accountsPerScale, 1600)},
	} {
		_, p, err := l.startRelay(db.source() + way.rule)
		if err != nil {
			return err
		}
		clients, err := l.dialMany(crowd, p.addr)
		if err != nil {
			return err
		}
		for _, state := range []string{"cold", "warm"} {
			l.progress("  %s, %s", way.name, state)
			var measured sample
			queries, err := rise(db.queries("pgbench_accounts"), func() (err error) {
				measured, err = side{p.target(cacheproxy), func() (sample, error) {
					return repeat(l.ctx, clients, 0, readAccounts(way.rows, way.pipeline))
				}}.measure()
				return err
			})
			if err != nil {
				return err
			}
			rows = append(rows, []string{way.name + ", " + state, count(float64(way.rows)), count(measured.rate * float64(way.pipeline)),
				count(queries), seconds(measured.p50), seconds(measured.p99), megabytes(measured.peak)})
			if state == "warm" {
				l.exactly(way.name+": queries when warm", queries, 0)
			}
		}
	}
	l.paragraph("%d clients read rows of `pgbench -i -s %d` as JSON, each once and in order. Cold is an empty Redis; the table is in memory throughout. "+
		"With a pipeline, p50 and p99 are for all its reads.", crowd, scale)
	l.table([]string{"Reading", "Rows", "Per second", "Queries", "p50", "p99", "Peak memory"}, rows...)
	return nil
}

// readAccounts shares out the first rows, a multiple of pipeline, and checks that each key gets its own.
func readAccounts(rows, pipeline int) step {
	var taken atomic.Int64
	return func(_ int, c *client) error {
		last := int(taken.Add(int64(pipeline)))
		if last > rows {
			return errDone
		}
		for id := last - pipeline + 1; id <= last; id++ {
			c.queue("GET", "account:"+strconv.Itoa(id))
		}
		if err := c.flush(); err != nil {
			return err
		}
		for id := last - pipeline + 1; id <= last; id++ {
			reply, err := c.receive()
			if err != nil {
				return err
			}
			if !bytes.HasPrefix(resp.Text(reply), []byte(`{"aid":`+strconv.Itoa(id)+",")) {
				return fmt.Errorf("GET account:%d got %.80q", id, reply)
			}
		}
		return nil
	}
}

func parsePgbench(text string) (float64, error) {
	match := pgbenchRate.FindStringSubmatch(text)
	if match == nil {
		return 0, errors.New("pgbench gave no rate: " + lastLines(text))
	}
	return strconv.ParseFloat(match[1], 64)
}
