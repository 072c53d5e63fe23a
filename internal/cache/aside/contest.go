package aside

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

const (
	// A fill through another proxy is looked for every heldPoll while a reader is held, and otherwise every idlePoll.
	heldPoll, idlePoll = 10 * time.Millisecond, 50 * time.Millisecond
	// longestWatch is how long a lease that nobody waits for is followed, to learn whether it is filled.
	longestWatch = 5 * time.Second
)

// contest is a lease that a reader on this proxy has met. What becomes of it is evidence. queues.mu guards it.
type contest struct {
	holder, host ID
	since, due   time.Time
	lastWanted   time.Time // by anyone but its holder; zero if never
	repeated     bool      // the holder has had its one free repeat
	held         bool
	tainted      bool // a delete has come in between, so it says nothing about the shape
	writtenHere  bool

	deadline time.Time // the latest of a reader that has been held
	lapsedAt time.Time // when its held readers were let go
	// pool is how many connections from the holder's host have been held at once, if the holder's own was one of them.
	pool int
}

// nextLook returns when to ask about the lease again, or 0 if it is of no more interest.
func (c *contest) nextLook(now time.Time, holding bool) time.Duration {
	switch {
	case holding:
		return max(min(heldPoll, c.due.Sub(now)), time.Millisecond)
	case c.lapsedAt.IsZero() && c.lastWanted.IsZero():
		// Only the free repeat must be remembered.
		return max(min(c.due.Sub(now), c.since.Add(longestWatch).Sub(now)), 0)
	case c.lapsedAt.IsZero() && now.Sub(c.lastWanted) < longestWatch:
		return idlePoll
	case c.held && now.Sub(c.lapsedAt) < min(2*c.due.Sub(c.since), longestWatch):
		return heldPoll
	}
	return 0
}

// countPool notes whether the readers that are held may be using up the holder's pool.
func (c *contest) countPool(waiters []*waiter) {
	conns := map[ID]bool{}
	for _, w := range waiters {
		if client := w.hold.client; w.held && w.mode == Waits && client.host == c.host {
			conns[client.conn] = true
		}
	}
	if conns[c.holder] {
		c.pool = max(c.pool, len(conns))
	}
}

// judge learns from an answer about all of a queue's readers, and holds or passes those that are staying.
func (r *Rule) judge(q *queue, all, staying []*waiter, answer Answer, now time.Time) {
	e := r.shapes.update(q.shape, func(e *evidence) { e.unansweredAfterOthers.add(answer.Unanswered, answer.Unanswered) })
	running := answer.State == Leased || answer.State == Tainted
	if c := q.contest; c != nil && (!running || answer.Granted || answer.Holder != c.holder) && r.conclude(q, answer, now) {
		q.contest, e = nil, r.shapes.get(q.shape)
	}
	q.terms = r.terms(&e)
	for _, w := range all {
		if w.held && w.settled && answer.State != Cached && (!answer.Granted || w != all[0]) {
			r.Stats.HoldsLapsed.Inc()
		}
	}
	if !running {
		for _, w := range staying {
			w.mode = passing(w.mode)
		}
		if answer.State == Deleted {
			r.Stats.Skipped.Deleted.Add(float64(len(all) - len(staying)))
		}
		return
	}

	if q.contest == nil && len(staying) == 0 {
		return
	}
	if q.contest == nil {
		q.contest = &contest{holder: answer.Holder, host: answer.Host}
	}
	c := q.contest
	c.since, c.due, c.tainted = now.Add(-answer.Age), now.Add(answer.Left), c.tainted || answer.State == Tainted
	for _, w := range staying {
		if w.mode == Waits && !r.holds(q, w, &e, now) {
			w.mode = Passes
		}
	}
	c.countPool(staying)
	if c.held && len(staying) == 0 && c.lapsedAt.IsZero() && now.After(c.deadline) {
		c.lapsedAt = now // Its readers' patience was shorter than the lease.
	}
}

// holds decides about a reader who has met a running lease, and holds it if that helps.
func (r *Rule) holds(q *queue, w *waiter, e *evidence, now time.Time) bool {
	c, h := q.contest, w.hold
	if h.client.conn == c.holder && !w.held {
		// The holder may do GET, lock, GET. Later reads on its connection are other callers only if there is a pool or a multiplexer.
		if !c.repeated || r.LearnsHold && !e.sharesConnections && !q.crowded {
			c.repeated = true
			return false
		}
	}
	c.lastWanted = now
	deadline := h.arrived.Add(r.patience(h.peer, q.terms, now))
	if r.Hold == 0 {
		return false
	}
	if reason := r.reasonToPass(c, w, e, deadline, now); reason != nil {
		reason.Inc()
		return false
	}
	w.held = w.held || h.keep(w, deadline)
	if w.held && deadline.After(c.deadline) {
		c.held, c.deadline = true, deadline
	}
	return w.held
}

// reasonToPass returns the counter of the reason why holding a reader would not help, or nil if it would.
func (r *Rule) reasonToPass(c *contest, w *waiter, e *evidence, deadline, now time.Time) prometheus.Counter {
	fill := c.since.Add(e.usual)
	if c.tainted {
		fill = fill.Add(e.usual)
	}
	switch skipped := &r.Stats.Skipped; {
	case e.seldomFilled(now):
		return skipped.Unfilled
	case w.hold.client.shared.Load():
		return skipped.SharedConnection
	case r.pools.passes(w.hold.client.host == c.host, now):
		return skipped.Pool
	case now.Before(e.holdsFrom):
		return skipped.Backoff
	case !w.held && fill.Add(e.usual/10).After(deadline):
		return skipped.SlowLoad
	}
	return nil
}

// conclude learns from a lease that is no longer running. It reports false while its fill is still looked for.
func (r *Rule) conclude(q *queue, answer Answer, now time.Time) (over bool) {
	c, shape := q.contest, q.shape
	switch {
	case c.tainted || c.lastWanted.IsZero():
	case answer.State == Cached && c.lapsedAt.IsZero():
		r.pools.noteRoom(c.pool, now)
		r.shapes.update(shape, func(e *evidence) {
			// A fill through this proxy has been timed already.
			if !c.writtenHere && c.held || e.fills == 0 {
				e.noteFill(now.Sub(c.since))
			}
			e.noteLease(true)
			if c.held {
				e.overlapped, e.pooled = true, e.pooled || c.pool > 0
				e.noteHold(true, now)
			}
		})
	case answer.State == Cached:
		r.Tasks.Go(func() { r.explainLapse(q.key, c, now) })
	case answer.State == Lapsed && !c.lapsedAt.IsZero():
		if c.nextLook(now, false) > 0 {
			return false
		}
		r.shapes.update(shape, func(e *evidence) {
			// Some keys of the shape are filled, and others, such as those of missing rows, are not.
			if e.fills > 0 {
				e.noteHold(false, now)
			}
		})
	case answer.State == Lapsed || answer.Abandoned:
		c.lapsedAt = now
		r.shapes.update(shape, func(e *evidence) { e.noteLease(false) })
		return answer.State != Lapsed || !c.held
	}
	return true
}

// explainLapse is for a lease whose first fill came only after its held readers had been let go. Their own fills show why:
//
//   - if the load is only slow, they come as long after the holder's as they were held;
//   - if the holder's fill was waiting for a connection, it comes at once, and theirs sooner than that;
//   - if it was lost, the first fill is already one of theirs.
func (r *Rule) explainLapse(key []byte, c *contest, filledAt time.Time) {
	held := c.lapsedAt.Sub(c.since)
	if r.pools.mayBeFull(c.pool) && c.pool > 1 && filledAt.Sub(c.lapsedAt) > held/4 {
		// The next burst may come before the verdict.
		r.pools.refresh(r.store, r.Now())
		r.store.SetPause(r.pools.suspect(filledAt.Add(held*5/4 + pauseRefresh)))
	}
	if !r.Tasks.Sleep(filledAt.Add(held * 5 / 4).Sub(r.Now())) {
		return
	}
	use, locked := r.memory.recent().use(r.id, key)
	lastFill := use.writtenAt
	locked.Unlock()
	load := lastFill.Sub(c.lapsedAt)
	atOnce := filledAt.Sub(c.lapsedAt) <= max(load/2, 2*heldPoll)
	switch {
	case load <= 0 || atOnce && load > held*9/10 || !atOnce && lastFill.Sub(filledAt) > held/2:
	case r.pools.mayBeFull(c.pool) && atOnce:
		r.pausePool(Blocks)
	case r.pools.mayBeFull(c.pool) && c.pool > 1:
		r.pausePool(Raises)
	default:
		r.shapes.update(shapeOf(key), func(e *evidence) { e.noteHold(false, r.Now()) })
	}
}

func (r *Rule) pausePool(pool Pool) {
	if pause, changed := r.pools.noteFull(pool, r.Now()); changed {
		r.Log.Info("held readers have filled a client's pool, so fewer are held", "rule", r.Name, "pool", pool, "for", pause.Length)
		r.store.SetPause(pause)
	}
}
