package main

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"strings"
)

// coldReads is a workload in which nearly every read loads a key.
type coldReads struct {
	name             string
	pipeline         int
	goal             float64 // the least ratio to the database's own rate; 0 for none
	textKey, mariaDB bool
}

func coldRows(l *lab) int { return sized(l, 1_000_000, 10_000) }

func (c coldReads) measure(l *lab) error {
	t := usualTraffic("GET", c.pipeline)
	t.keys = coldRows(l)
	start, param := l.postgresAlone, "int"
	if c.mariaDB {
		start = l.mariaDBAlone
	}
	if c.textKey {
		param = "text"
	}
	db, alone, err := start(items{first: firstID, rows: t.keys, textKey: c.textKey})
	if err != nil {
		return err
	}
	redis, p, err := l.startRelay(source(db.URL) + rules(rule(keyPrefix, loadedBy(itemQuery, param))))
	if err != nil {
		return err
	}
	race, err := l.race(alone, l.flushing(redis, countingLoads(p, l.benchmarking(p.target(), t))))
	if err == nil && c.goal > 0 {
		l.atLeast("rate against "+alone.name, race.ratio(rate, cacheproxy, alone.name), c.goal, fraction)
	}
	return err
}

// postgresAlone starts a database, and returns the side that reads it without a cache.
func (l *lab) postgresAlone(table items) (db database, _ side, _ error) {
	program, err := find("pgbench", "postgresql")
	if err != nil {
		return db, side{}, err
	}
	if db, err = l.startPostgres(1, table); err != nil {
		return db, side{}, err
	}
	script, err := l.writeFile(".sql", fmt.Sprintf("\\set id random(%d, %d)\n%s\n", table.first, table.last(), itemQuery))
	length := "--time=" + strconv.Itoa(max(1, int(l.RunTime.Seconds()))) // pgbench takes only whole seconds.
	return db, side{target: target{name: "pgbench"}, run: func() (measured sample, _ error) {
		text, err := output(command(l.ctx, program, "--no-vacuum", "--protocol=prepared", "--client="+strconv.Itoa(crowd), length, "--file="+script, db.URL))
		if err == nil {
			measured.rate, err = parsePgbench(text)
		}
		return measured, err
	}}, err
}

var pgbenchRate = regexp.MustCompile(`(?m)^tps = ([0-9.]+)`)

func parsePgbench(text string) (float64, error) {
	found := pgbenchRate.FindStringSubmatch(text)
	if found == nil {
		return 0, fmt.Errorf("pgbench gave no result: %s", lastLines(text))
	}
	return strconv.ParseFloat(found[1], 64)
}

// mariaDBAlone is postgresAlone for MariaDB, with Go's database/sql in place of pgbench.
func (l *lab) mariaDBAlone(table items) (database, side, error) {
	db, err := l.startMariaDB(crowd, table, "--innodb-buffer-pool-size=128M")
	if err != nil {
		return db, side{}, err
	}
	statement, err := db.DB.PrepareContext(l.ctx, strings.Replace(itemQuery, ":id", "?", 1))
	return db, side{target: target{name: "database/sql"}, run: func() (sample, error) {
		return l.repeatForATurn(make([]*client, crowd), func(int, *client) error {
			return statement.QueryRow(table.first + rand.IntN(table.rows)).Scan(new(int64))
		})
	}}, err
}

// countingLoads counts only those of a side's reads that were loaded, since a few keys are drawn twice.
func countingLoads(p *proxy, s side) side {
	return side{target: s.target, run: func() (measured sample, err error) {
		loads, err := rise(p.counter("cacheproxy_loads_total"), func() (err error) {
			measured, err = s.run()
			return err
		})
		if measured.requests > 0 {
			measured.rate, measured.requests = measured.rate*loads/measured.requests, loads
		}
		return measured, err
	}}
}
