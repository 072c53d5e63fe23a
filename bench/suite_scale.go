package main

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// aboutTenTimes is the most that ten times the input may cost.
const aboutTenTimes = 15

func scaleSuite(l *lab) {
	l.workload("idle clients", idleClients)
	l.workload("large value", func(l *lab) error {
		return tenfold(l, sized(l, 100*megabyte, megabyte), "bytes, stored and read back", largeValue)
	})
	l.workload("many arguments", func(l *lab) error { return tenfold(l, sized(l, 1_000_000, 10_000), "keys in one MGET", manyArguments) })
	l.workload("long pipeline", func(l *lab) error {
		return tenfold(l, sized(l, 1_000_000, 10_000), "commands, written before any is read", longPipeline)
	})
	l.workload("a connection for each request", reconnecting)
	l.workload("Redis restarts", recovery)
}

func idleClients(l *lab) error {
	redis, p, err := l.startRelay("")
	if err != nil {
		return err
	}
	clients, err := l.dialMany(sized(l, 10_000, 200), p.addr)
	if err != nil {
		return err
	}
	if err := together(clients, touch); err != nil {
		return err
	}
	l.sleep(sized(l, 3*time.Second, 0))
	resident, peak, memoryErr := memory(p.pid())
	connected, infoErr := l.infoCounter("connected_clients", redis)()
	// They are all still served.
	if err := errors.Join(memoryErr, infoErr, together(clients, touch)); err != nil {
		return err
	}
	l.paragraph("%s clients connect, send one command at the same moment, and fall idle. Memory peaked at %s.", count(float64(len(clients))), megabytes(peak))
	l.under("Idle clients: resident memory", resident, 250*megabyte, megabytes)
	l.under("Idle clients: connections to Redis", connected-1, 10, count) // one is the benchmark's
	return nil
}

// bulk is an input of some size: commands, and a test of the last one's reply.
type bulk struct {
	commands []byte
	replies  int
	isRight  func(last []byte) bool
}

func largeValue(size int) bulk {
	value := strings.Repeat("x", size)
	return bulk{resp.AppendCommand(resp.Command("SET", "large", value), "GET", "large"), 2,
		func(last []byte) bool { return string(resp.Text(last)) == value }}
}

func manyArguments(size int) bulk {
	args := []string{"MGET"}
	for n := range size {
		args = append(args, key(n))
	}
	want := resp.Array(slices.Repeat([][]byte{resp.Null(2)}, size))
	return bulk{resp.Command(args...), 1, func(last []byte) bool { return bytes.Equal(last, want) }}
}

func longPipeline(size int) bulk {
	commands := append(resp.Command("DEL", "counter"), bytes.Repeat(resp.Command("INCR", "counter"), size)...)
	return bulk{commands, 1 + size, func(last []byte) bool { return string(resp.Text(last)) == strconv.Itoa(size) }}
}

// send counts as one request.
func (b bulk) send(c *client) (sample, error) {
	began := time.Now()
	if err := c.write(b.commands); err != nil {
		return sample{}, err
	}
	last, err := c.receiveLast(b.replies)
	took := time.Since(began).Seconds()
	if err == nil && !b.isRight(last) {
		err = fmt.Errorf("the last reply is wrong: %d bytes, starting %.80q", len(last), last)
	}
	return sample{requests: 1, p50: took}, err
}

// tenfold sets an input against a tenth of it. Each has a Redis and a proxy of its own, for their peak memory.
func tenfold(l *lab, size int, what string, input func(size int) bulk) error {
	const tenth = ", a tenth"
	var sides []side
	for _, part := range []struct {
		suffix string
		bulk
	}{{tenth, input(size / 10)}, {"", input(size)}} {
		redis, p, err := l.startRelay("")
		if err != nil {
			return err
		}
		for _, to := range []target{directTo(redis), p.target(cacheproxy)} {
			c, err := l.dial(to.addr)
			if err != nil {
				return err
			}
			sides = append(sides, side{to.named(to.name + part.suffix), func() (sample, error) { return part.send(c) }})
		}
	}
	race, err := l.race(fewRounds, sides...)
	if err != nil {
		return err
	}
	var rows [][]string
	for _, name := range []string{direct, cacheproxy} {
		rows = append(rows, []string{name, seconds(race.median(p50, name+tenth)), seconds(race.median(p50, name)),
			race.ratio(p50, name, name+tenth).String(), race.ratio(cpu, name, name+tenth).String(), megabytes(race.last(name + tenth).peak), megabytes(race.last(name).peak)})
	}
	l.paragraph("%s %s, against a tenth of that.", count(float64(size)), what)
	l.table([]string{"Side", "Time, a tenth", "Time, whole", "Ratio", "Ratio of CPU time", "Peak memory, a tenth", "Peak memory, whole"}, rows...)
	l.atMost(l.name+": time against a tenth", race.ratio(p50, cacheproxy, cacheproxy+tenth).median, aboutTenTimes, ratio)
	return nil
}

func reconnecting(l *lab) error {
	redis, p, err := l.startRelay("")
	if err != nil {
		return err
	}
	t := usualTraffic("GET", 1)
	t.flags = []string{"-k", "0"}
	if err := l.fill(redis.Addr, t); err != nil {
		return err
	}
	// Closed connections hold their ports for a while, so the runs have a size and not a length.
	var sides []side
	for _, to := range []target{directTo(redis), p.target(cacheproxy)} {
		sides = append(sides, side{to, func() (sample, error) { return l.benchmark(to.addr, t, sized(l, 5000, 200)) }})
	}
	race, err := l.race(fewRounds, sides...)
	if err == nil {
		l.printRaces(race)
	}
	return err
}

func recovery(l *lab) error {
	redis, p, err := l.startRelay("")
	if err != nil {
		return err
	}
	clients, err := l.dialMany(crowd, p.addr)
	if err != nil {
		return err
	}
	if err := together(clients, touch); err != nil {
		return err
	}
	var rows [][]string
	var longest float64
	for _, outage := range []time.Duration{100 * time.Millisecond, time.Second, 5 * time.Second}[:sized(l, 3, 1)] {
		redis.Kill()
		launched := make(chan time.Time, 1)
		go func() {
			l.sleep(outage)
			at := time.Now()
			redis.Start()
			launched <- at
		}()
		failed, err := l.repeatFor(outage+patience, clients, 5*time.Millisecond, func(i int, c *client) error {
			err := touch(i, c)
			if err == nil {
				return errDone
			}
			if errors.As(err, new(errorReply)) {
				return nil
			}
			return err
		})
		took := time.Since(<-launched).Seconds()
		if err != nil {
			return err
		}
		rows, longest = append(rows, []string{outage.String(), count(failed.requests), seconds(took)}), max(longest, took)
	}
	l.paragraph("Redis is killed and started again, while %d clients stay connected and retry every 5 ms. The time includes Redis's own start.", crowd)
	l.table([]string{"Down for", "Errors", "Until every client is served"}, rows...)
	l.atMost("Recovery after Redis restarts, the longest", longest, 1, seconds)
	return nil
}
