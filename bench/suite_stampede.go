package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// stampedeQuery gives the time at which it ended, on the clock that the readers share.
const stampedeQuery = "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint FROM items, pg_sleep(%g) WHERE id = :id"

func stampedeSuite(l *lab) {
	l.workload("stampede on one proxy", func(l *lab) error { return stampede(l, 1, 100*time.Millisecond) })
	l.workload("stampede on three proxies", func(l *lab) error { return stampede(l, 3, sized(l, 1500*time.Millisecond, 200*time.Millisecond)) })
}

// rush is what a crowd that misses one key together comes to. Times are in seconds.
type rush struct {
	queries  float64
	longest  float64 // a reader's wait
	afterSQL float64 // the longest from the end of a query to an answer that came from it
}

func stampede(l *lab, proxyCount int, queryTime time.Duration) error {
	readers, pool := sized(l, 1000, 30), sized(l, 200, 10)
	query := fmt.Sprintf(stampedeQuery, queryTime.Seconds())
	db, err := l.startPostgres(pool, itemsTable(2))
	if err != nil {
		return err
	}
	redis, err := l.startRedis()
	if err != nil {
		return err
	}
	config := inFrontOf(redis.Addr) + db.source() + strings.Replace(itemRule("item:", "1h"), itemQuery, query, 1)
	proxies, err := l.startProxies(slices.Repeat([]string{config}, proxyCount)...)
	if err != nil {
		return err
	}
	var addrs []string
	for _, p := range proxies {
		addrs = append(addrs, p.addr)
	}
	with, err := l.rush(db, readers, addrs, func(c *client) (int64, error) { return c.number("GET", "item:1") })
	if err != nil {
		return err
	}
	if err := db.openAll(); err != nil {
		return err
	}
	without, err := l.rush(db, readers, []string{redis.Addr}, func(c *client) (ended int64, err error) {
		reply, err := c.do("GET", "item:2")
		if err != nil || !resp.IsNull(reply) {
			ended, _ = resp.Int(reply)
			return ended, err
		}
		if err := db.DB.QueryRowContext(l.ctx, positional(query), 2).Scan(&ended); err != nil {
			return 0, err
		}
		_, err = c.do("SET", "item:2", strconv.FormatInt(ended, 10))
		return ended, err
	})
	if err != nil {
		return err
	}

	l.paragraph("%s readers miss one key, whose query takes %v. PostgreSQL counts the queries.", count(float64(readers)), queryTime)
	l.table([]string{"Readers", "Queries", "Longest wait", "From a query's end to its last answer"},
		[]string{fmt.Sprintf("Cache-aside on Redis, with %d connections to PostgreSQL", pool), count(without.queries), seconds(without.longest), ""},
		[]string{"Reading through, " + strings.TrimPrefix(l.name, "stampede "), count(with.queries), seconds(with.longest), seconds(with.afterSQL)})
	l.exactly(l.name+": queries", with.queries, 1)
	l.atMost(l.name+": from the query's end to the last answer", with.afterSQL, 0.100, seconds)
	return nil
}

// rush has connected readers read at once. read returns the value of stampedeQuery.
func (l *lab) rush(db *database, readers int, addrs []string, read func(*client) (int64, error)) (r rush, err error) {
	clients, err := l.dialMany(readers, addrs...)
	if err != nil {
		return r, err
	}
	if err := together(clients, touch); err != nil {
		return r, err
	}
	waits, afterSQL := make([]float64, readers), make([]float64, readers)
	r.queries, err = rise(db.queries("items"), func() error {
		began := time.Now()
		return together(clients, func(i int, c *client) error {
			ended, err := read(c)
			waits[i], afterSQL[i] = time.Since(began).Seconds(), time.Since(time.UnixMicro(ended)).Seconds()
			return err
		})
	})
	r.longest, r.afterSQL = slices.Max(waits), slices.Max(afterSQL)
	return r, err
}
