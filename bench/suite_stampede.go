package main

import (
	"fmt"
	"slices"
	"strconv"
	"time"
)

// stampedeQuery gives the time at which it ended, on the clock that the readers share.
const stampedeQuery = "SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint FROM items, pg_sleep(%g) WHERE id = :id"

// stampede is a crowd of readers who miss one key at the same moment.
type stampede struct {
	readers, pool, bursts int
	queryTime             time.Duration
	kind                  ruleKind // with noRule, the readers use Redis directly
	proxies               int
}

func stampedeSuite(l *lab) {
	s := stampede{readers: sized(l, 1000, 30), pool: sized(l, 200, 10), bursts: sized(l, 3, 1)}
	l.describe("%s readers miss one key at once, in each of %d bursts. After a nil, a reader queries PostgreSQL on a pool of %d connections and stores the result. "+
		"The cache-aside rule has `recomputable: true` and `hold: 3s`. PostgreSQL counts the queries. Goals are for the worst burst.", count(float64(s.readers)), s.bursts, s.pool)
	short, long := 100*time.Millisecond, sized(l, 1500*time.Millisecond, 200*time.Millisecond)
	for _, c := range []struct {
		name      string
		queryTime time.Duration
		kind      ruleKind
		proxies   int
	}{
		{"plain Redis", short, noRule, 0},
		{"read-through on one proxy", short, readThrough, 1},
		{"plain Redis", long, noRule, 0},
		{"read-through on three proxies", long, readThrough, 3},
		{"cache-aside on three proxies", long, recomputable, 3},
	} {
		s.queryTime, s.kind, s.proxies = c.queryTime, c.kind, c.proxies
		l.workload(fmt.Sprintf("a query of %v, %s", c.queryTime, c.name), s.measure)
	}
}

func (s stampede) query() string { return fmt.Sprintf(stampedeQuery, s.queryTime.Seconds()) }

func (s stampede) measure(l *lab) error {
	db, readers, err := s.start(l)
	if err != nil {
		return err
	}
	var queries, longestWait, afterQuery []float64
	for burst := range s.bursts {
		waits, delays := make([]float64, s.readers), make([]float64, s.readers)
		ran, err := rise(db.queries(l.ctx), func() error {
			began := time.Now()
			return together(readers, func(i int, c *client) error {
				ended, err := c.cached("item:"+strconv.Itoa(burst+1), func() (value int64, err error) {
					err = db.DB.QueryRowContext(l.ctx, positional(s.query()), burst+1).Scan(&value)
					return value, err
				})
				waits[i], delays[i] = time.Since(began).Seconds(), time.Since(time.UnixMicro(ended)).Seconds()
				return err
			})
		})
		if err != nil {
			return err
		}
		queries, longestWait, afterQuery = append(queries, ran), append(longestWait, slices.Max(waits)), append(afterQuery, slices.Max(delays))
	}

	l.row("Workload | Queries | Longest wait | From a query's end to its last answer",
		l.name, spreadOf(queries).in(count), spreadOf(longestWait).in(seconds), spreadOf(afterQuery).in(seconds))
	if s.kind == noRule {
		return nil
	}
	l.exactly("queries", spreadOf(queries), 1)
	if s.kind == readThrough {
		l.atMost("from the query's end to the last answer", once(slices.Max(afterQuery)), 0.1, seconds)
	} else {
		l.atMost("longest wait", once(slices.Max(longestWait)), s.queryTime.Seconds()+0.2, seconds)
	}
	return nil
}

// start starts the servers, and connects the readers.
func (s stampede) start(l *lab) (db database, readers []*client, err error) {
	if db, err = l.startPostgres(s.pool, items{first: 1, rows: s.bursts}); err != nil {
		return db, nil, err
	}
	redis, err := l.startRedis()
	if err != nil {
		return db, nil, err
	}
	config := rules(rule("item:", "recomputable: true", "hold: 3s"))
	if s.kind == readThrough {
		config = patientSource(db.URL) + rules(rule("item:", loadedBy(s.query(), "int")))
	}
	proxies, err := l.startProxies(s.proxies, inFrontOf(redis.Addr)+config)
	if err != nil {
		return db, nil, err
	}
	var addrs []string
	for _, p := range proxies {
		addrs = append(addrs, p.addr)
	}
	if s.kind == noRule {
		addrs = []string{redis.Addr}
	}
	if readers, err = l.dialMany(s.readers, addrs...); err != nil {
		return db, nil, err
	}
	return db, readers, together(readers, touch)
}
