package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	// The application has as many connections to PostgreSQL as a source has by default.
	incidentPool      = 16
	incidentQueryTime = 10 * time.Millisecond
	incidentPause     = 20 * time.Millisecond
	incidentInterval  = 250 * time.Millisecond
)

var incidentQuery = fmt.Sprintf("SELECT version FROM items, pg_sleep(%g) WHERE id = :id", incidentQueryTime.Seconds())

func incidentSuite(l *lab) { l.workload("Redis is flushed", flushedRedis) }

// incident is an application that reads items, and loads and stores those that it misses.
type incident struct {
	*lab
	db            *database
	callers, keys int
	before, after time.Duration // the flush
}

// course is how one side fared, interval by interval.
type course struct {
	name                   string
	queries, p99, hitRatio []point
	// Since the flush:
	reads, allQueries, distinct float64
	times                       []float64
}

// timedRead is one caller's read, with its load if it missed. Times are in seconds.
type timedRead struct {
	ended, took float64
}

func flushedRedis(l *lab) (err error) {
	in := incident{
		lab: l, callers: sized(l, 200, 10), keys: sized(l, zipfKeys, 1000),
		before: sized(l, 3*time.Second, 2*incidentInterval), after: sized(l, 12*time.Second, 2*incidentInterval),
	}
	if in.db, err = l.startPostgres(incidentPool+1, itemsTable(in.keys)); err != nil {
		return err
	}
	if err := in.db.openAll(); err != nil {
		return err
	}
	through := in.db.source() + strings.Replace(itemRule("item:", "1h"), itemQuery, incidentQuery, 1)
	var courses []*course
	var rows [][]string
	for _, way := range []struct{ name, config string }{
		{"plain Redis", ""},
		{"cache-aside rule", "rules: [{prefix: \"item:\"}]\n"},
		{"read-through rule", through},
		{"with batch_query", through + "      batch_query: " + strings.NewReplacer("SELECT", "SELECT id,", "= :id", "IN (:id)").Replace(incidentQuery) + "\n"},
	} {
		l.progress("  %s, for %v", way.name, in.before+in.after)
		c, err := in.play(way.config)
		if err != nil {
			return fmt.Errorf("%s: %w", way.name, err)
		}
		c.name, courses = way.name, append(courses, c)
		rows = append(rows, append([]string{c.name, count(c.reads), count(c.allQueries), count(c.distinct)}, percentiles(c.times)...))
	}
	l.paragraph("%d callers read %s cached keys in a Zipf distribution with exponent %g, each with a pause of %v after each read, and after %v Redis is flushed. "+
		"A query takes %v, on one of %d connections. A read's time includes its query and SET, and the hit ratio is the share of reads that caused no load. The table is of the %v after the flush.",
		in.callers, count(float64(in.keys)), zipfExponent, incidentPause, in.before, incidentQueryTime, incidentPool, in.after)
	l.table([]string{"Side", "Reads", "Queries", "Keys loaded", "p50", "p99", "Longest"}, rows...)
	l.exactly("Redis is flushed: repeated queries under a read-through rule", courses[2].allQueries-courses[2].distinct, 0)
	return l.saveChart("incident", incidentChart(fmt.Sprintf("Redis is flushed after %v, under %d callers", in.before, in.callers), courses))
}

// play runs the incident on a new Redis, behind a proxy unless config is empty.
func (in incident) play(config string) (*course, error) {
	redis, err := in.startRedis()
	if err != nil {
		return nil, err
	}
	var ownLoads atomic.Int64
	addr, loads := redis.Addr, func() (float64, error) { return float64(ownLoads.Load()), nil } //nolint:unparam // A proxy's counter can fail.
	if config != "" {
		p, err := in.startProxy(inFrontOf(redis.Addr) + config)
		if err != nil {
			return nil, err
		}
		defer p.kill()
		if addr = p.addr; strings.Contains(config, "load:") {
			loads = p.counter("cacheproxy_loads_total")
		}
	}
	clients, err := in.dialMany(in.callers, addr)
	if err != nil {
		return nil, err
	}
	if err := in.warm(redis); err != nil {
		return nil, err
	}

	reads, turns := make([][]timedRead, in.callers), make(chan struct{}, incidentPool)
	zipfs := make([]*rand.Zipf, in.callers)
	for i := range zipfs {
		zipfs[i] = rand.NewZipf(rand.New(rand.NewPCG(1, uint64(i))), zipfExponent, 1, uint64(in.keys-1))
	}
	var totals []reading
	queries, began := in.db.queries("items"), time.Now()
	note := func() error {
		total, err := queries()
		loaded, loadsErr := loads()
		totals = append(totals, reading{time.Since(began).Seconds(), total, loaded})
		return errors.Join(err, loadsErr)
	}
	err = in.during(func() error {
		for at := time.Duration(0); at <= in.before+in.after; at += incidentInterval {
			in.sleep(time.Until(began.Add(at)))
			if err := note(); err != nil {
				return err
			}
			if at == in.before {
				if err := redis.Client().FlushAll(in.ctx).Err(); err != nil {
					return err
				}
			}
		}
		return nil
	}, repeating(new(sample), clients, incidentPause, func(i int, c *client) error {
		id, sent := int(zipfs[i].Uint64())+1, time.Now()
		err := in.read(c, id, turns, &ownLoads)
		reads[i] = append(reads[i], timedRead{time.Since(began).Seconds(), time.Since(sent).Seconds()})
		return err
	}))
	if err != nil {
		return nil, err
	}
	c := newCourse(totals, slices.Concat(reads...), in.before)
	last, err := queries()
	c.allQueries = last - totals[0].queries
	// No key expires, so each that was loaded is there.
	cached, keysErr := redis.Client().Keys(in.ctx, "item:*").Result()
	c.distinct = float64(len(cached))
	return c, errors.Join(err, keysErr)
}

func (in incident) warm(redis *testenv.Redis) error {
	c, err := in.dial(redis.Addr)
	for first := 1; first <= in.keys && err == nil; first += 1000 {
		for id := range 1000 {
			c.queue("SET", "item:"+strconv.Itoa(first+id), "0", "EX", "3600")
		}
		_, err = c.exchange(1000)
	}
	return err
}

func (in incident) read(c *client, id int, turns chan struct{}, loads *atomic.Int64) error {
	name := "item:" + strconv.Itoa(id)
	reply, err := c.do("GET", name)
	if err != nil || !resp.IsNull(reply) {
		return err
	}
	var version string
	loads.Add(1)
	turns <- struct{}{}
	err = in.db.DB.QueryRowContext(in.ctx, positional(incidentQuery), id).Scan(&version)
	<-turns
	if err == nil {
		_, err = c.do("SET", name, version, "EX", "3600")
	}
	return err
}

// reading is the totals at a time, in seconds.
type reading struct{ at, queries, loads float64 }

func newCourse(totals []reading, reads []timedRead, flush time.Duration) *course {
	c := &course{}
	for i, to := range totals[1:] {
		from := totals[i]
		var times []float64
		for _, r := range reads {
			if from.at < r.ended && r.ended <= to.at {
				times = append(times, r.took)
			}
		}
		queries := to.queries - from.queries
		c.queries = append(c.queries, point{to.at, queries / (to.at - from.at)})
		if len(times) > 0 {
			c.p99 = append(c.p99, point{to.at, 1000 * quantile(times, 0.99)})
			c.hitRatio = append(c.hitRatio, point{to.at, 100 * max(0, 1-(to.loads-from.loads)/float64(len(times)))})
		}
		if from.at >= flush.Seconds() {
			c.times = append(c.times, times...)
		}
	}
	c.reads = float64(len(c.times))
	return c
}

func incidentChart(title string, courses []*course) string {
	const height, gap = 150.0, 55.0
	var legend []string
	var queries, p99s, hitRatios [][]point
	for _, c := range courses {
		legend, queries, p99s, hitRatios = append(legend, c.name), append(queries, c.queries), append(p99s, c.p99), append(hitRatios, c.hitRatio)
	}
	c, top := newCanvas(title, plotTop+3*(height+gap), legend), plotTop+gap/2
	for _, panel := range []struct {
		name  string
		lines [][]point
	}{{"Queries per second", queries}, {"p99 of a read, in ms", p99s}, {"Hit ratio, in %", hitRatios}} {
		c.text(16, top-14, "start", panel.name)
		c.plot(top, top+height, panel.lines)
		top += height + gap
	}
	return c.finish()
}
