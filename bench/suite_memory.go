package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

func memorySuite(l *lab) {
	clients, size := sized(l, 10_000, 200), sized(l, 100, 2)
	l.describe("The proxy has its admin address on. Idle clients have each sent one command, all at the same moment. The large value is stored with a TTL and read back.")
	l.workload("idle", idleProxy)
	l.workload(count(float64(clients))+" idle clients", func(l *lab) error { return idleClients(l, clients) })
	for _, kind := range []ruleKind{noRule, barePrefix, recomputable, readThrough} {
		l.workload(fmt.Sprintf("a value of %d MB, %s", size, kind), func(l *lab) error { return largeValue(l, size*megabyte, kind) })
	}
}

// reportMemory adds the proxy's memory to the suite's table, and returns it.
func (l *lab) reportMemory(p *proxy) (resident, peak float64, err error) {
	if resident, peak, err = memory(p.pid()); err == nil {
		l.row("Workload | Resident | At the peak", l.name, megabytes(resident), megabytes(peak))
	}
	return resident, peak, err
}

func idleProxy(l *lab) error {
	_, p, err := l.startUnder(noRule)
	if err != nil {
		return err
	}
	l.sleep(sized(l, 2*time.Second, 0))
	resident, _, err := l.reportMemory(p)
	if err == nil {
		l.under("resident memory", once(resident), 40*megabyte, megabytes)
	}
	return err
}

func idleClients(l *lab, n int) error {
	redis, p, err := l.startUnder(noRule)
	if err != nil {
		return err
	}
	clients, err := l.dialMany(n, p.addr)
	if err != nil {
		return err
	}
	if err := together(clients, touch); err != nil {
		return err
	}
	l.sleep(sized(l, 3*time.Second, 0))
	resident, _, memoryErr := l.reportMemory(p)
	connected, infoErr := l.infoCounter("connected_clients", redis)()
	// A second command shows that the proxy has kept every client.
	if err := errors.Join(memoryErr, infoErr, together(clients, touch)); err != nil {
		return err
	}
	l.under("resident memory", once(resident), 250*megabyte, megabytes)
	l.under("connections to Redis", once(connected-1), 10, count) // One connection is the benchmark's.
	return nil
}

func largeValue(l *lab, size int, kind ruleKind) error {
	_, p, err := l.startUnder(kind)
	if err != nil {
		return err
	}
	c, err := l.dial(p.addr)
	if err != nil {
		return err
	}
	value := strings.Repeat("x", size)
	if _, err := c.do("SET", key(0), value, "EX", "600"); err != nil {
		return err
	}
	reply, err := c.do("GET", key(0))
	if err != nil {
		return err
	}
	if string(resp.Text(reply)) != value {
		return fmt.Errorf("GET got %d bytes, which are not the value", len(reply))
	}
	_, peak, err := l.reportMemory(p)
	if err == nil {
		l.atMost("peak memory", once(peak), 150*megabyte, megabytes)
	}
	return err
}
