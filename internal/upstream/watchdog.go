package upstream

import (
	"fmt"
	"time"
)

const (
	// A shared connection counts as stalled once it has been silent for two stallTicks.
	stallTick = 8 * time.Millisecond
	// slowTick is the watchdog's tick at all other times, unless redis.timeout needs a shorter one.
	slowTick = 250 * time.Millisecond
	// probeAfter is the silence after which TCP is made to check that the host is still there.
	probeAfter = time.Second
)

// watchdog measures how long a connection is silent while a reply is outstanding. It marks a shared connection as stalled, and
// closes any connection that is silent for too long or whose host is dead. Conn.mu guards it.
//
// It adds up its own ticks and reads no clock, so a pause of the whole proxy is not blamed on Redis.
type watchdog struct {
	conn    *Conn
	timer   *time.Timer
	running bool
	probing bool
	tick    time.Duration // the length of the current tick

	reads, writes uint64        // the connection's counts at the last tick
	silent        time.Duration // since the last read
	overdue       time.Duration // the silence that counts toward the timeout; an upload or a blocking command resets it
}

func (w *watchdog) init(c *Conn) {
	w.conn, w.timer = c, time.AfterFunc(time.Hour, w.check)
	w.timer.Stop()
}

func (w *watchdog) start() {
	if !w.running {
		w.running, w.reads, w.silent, w.overdue = true, w.conn.reads.Load(), 0, 0
		w.schedule()
	}
}

func (w *watchdog) schedule() {
	c := w.conn
	if w.tick = min(slowTick, c.patience/16); c.onStall != nil && w.silent < 2*stallTick {
		w.tick = min(w.tick, stallTick)
	}
	w.timer.Reset(w.tick)
}

func (w *watchdog) check() {
	c := w.conn
	patient := c.owner != nil && c.owner.Patient()
	c.mu.Lock()
	stalled := w.checkLocked(patient)
	c.mu.Unlock()
	if stalled {
		c.onStall()
	}
}

// checkLocked reports whether the connection has just become stalled.
func (w *watchdog) checkLocked(patient bool) (stalled bool) {
	c := w.conn
	if c.cause != nil || c.received.Load() == c.sent {
		w.running = false
		c.stalled.Store(false)
		w.probe(false)
		return false
	}
	w.silent, w.overdue = w.silent+w.tick, w.overdue+w.tick
	if reads := c.reads.Load(); reads != w.reads {
		w.reads, w.silent, w.overdue = reads, 0, 0
	}
	if c.writes != w.writes || patient && c.ready.Load() {
		w.writes, w.overdue = c.writes, 0
	}
	w.probe(c.pool.probesHosts && w.silent >= probeAfter)
	switch {
	case w.overdue >= c.patience:
		c.abortLocked(fmt.Errorf("no answer within %v", c.patience))
	case w.probing && c.socket.Unreachable(c.pool.timeout):
		c.abortLocked(fmt.Errorf("the host has acknowledged nothing for %v", c.pool.timeout))
	default:
		w.schedule()
		stalled = c.onStall != nil && c.ready.Load() && w.silent >= 2*stallTick
		return !c.stalled.Swap(stalled) && stalled
	}
	return false
}

func (w *watchdog) probe(on bool) {
	if socket := w.conn.socket; on != w.probing && socket != nil {
		w.probing = on
		socket.Probe(on)
	}
}
