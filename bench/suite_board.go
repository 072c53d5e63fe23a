package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"
)

const (
	scoresTable = "CREATE TABLE scores AS SELECT 'player' || n AS member, (n::bigint * 7919) %% 1000003 AS score FROM generate_series(0, %d) n"
	boardRule   = `  - prefix: "board"
    params: ""
    ttl: 1h
    on_write: apply
    load: {source: db, as: zset, query: "SELECT member, score FROM scores"}
`
)

func boardSuite(l *lab) { l.workload("rebuild a leaderboard", rebuildBoard) }

// boardWatch counts the boards that readers see with only some of their members.
type boardWatch struct {
	members int64
	partial atomic.Int64
}

// look reads the board's size. Redis itself may have no board; the proxy may not.
func (w *boardWatch) look(mayBeAbsent bool) step {
	return func(_ int, c *client) error {
		size, err := c.number("ZCARD", "board")
		if err == nil && size != w.members && (size != 0 || !mayBeAbsent) {
			w.partial.Add(1)
		}
		return err
	}
}

func rebuildBoard(l *lab) error {
	const scorers, pause = 10, time.Millisecond
	members := sized(l, 500_000, 5000)
	db, err := l.startPostgres(1, fmt.Sprintf(scoresTable, members-1))
	if err != nil {
		return err
	}
	redis, p, err := l.startRelay(db.source()+boardRule, "--slowlog-log-slower-than", "100", "--slowlog-max-len", "100000")
	if err != nil {
		return err
	}
	proxied, err := l.dialMany(2+scorers, p.addr)
	if err != nil {
		return err
	}
	straight, err := l.dialMany(2, redis.Addr)
	if err != nil {
		return err
	}
	if err := proxied[0].expect(int64(members), "ZCARD", "board"); err != nil {
		return err
	}

	watch := &boardWatch{members: int64(members)}
	var increments, looks, straightLooks sample
	var took time.Duration
	rebuild := func() error {
		l.sleep(l.RunTime)
		// DEL would itself stall Redis, while it frees the members.
		if err := proxied[0].expect(1, "UNLINK", "board"); err != nil {
			return err
		}
		lost := time.Now()
		err := l.await("the board to be rebuilt", func() error { return straight[0].expect(int64(members), "ZCARD", "board") })
		took = time.Since(lost)
		l.sleep(sized(l, 2*time.Second, l.RunTime)) // for whatever the proxy clears up afterwards
		return err
	}
	queries, err := rise(db.queries("scores"), func() error {
		return l.during(rebuild, repeating(&looks, proxied[1:2], pause, watch.look(false)), repeating(&straightLooks, straight[1:], pause, watch.look(true)),
			repeating(&increments, proxied[2:], pause, func(_ int, c *client) error {
				_, err := c.number("ZINCRBY", "board", "1", "player"+strconv.Itoa(rand.IntN(members)))
				return err
			}))
	})
	if err != nil {
		return err
	}
	slow, err := redis.Client().SlowLogGet(l.ctx, -1).Result()
	if err != nil {
		return err
	}
	var stall time.Duration
	for _, entry := range slow {
		stall = max(stall, entry.Duration)
	}
	_, peak, err := memory(p.pid())
	if err != nil {
		return err
	}
	l.paragraph("A cached board is deleted while %d clients keep sending ZINCRBY. Its size is read every millisecond, both through the proxy and from Redis.", scorers)
	l.table([]string{"Members", "Rebuilt in", "Queries", "Increments", "Reads of its size", "Peak memory"},
		[]string{count(float64(members)), seconds(took.Seconds()), count(queries), count(increments.requests), count(looks.requests + straightLooks.requests), megabytes(peak)})
	l.exactly("Queries for the rebuild", queries, 1)
	l.atMost("Redis's longest command, by SLOWLOG", stall.Seconds(), 0.050, seconds)
	if l.exactly("Partial boards seen", float64(watch.partial.Load()), 0); watch.partial.Load() > 0 {
		return errors.New("a reader saw a partial board")
	}
	return nil
}
