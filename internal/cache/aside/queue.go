package aside

import (
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// Whatever is waiting goes to Redis together, with up to maxWorkers round trips of maxQuestions under way.
	maxWorkers, maxQuestions = 2, 1024
	// stallAfter is how long readers wait for Redis to answer about them. It takes longer during CLIENT PAUSE WRITE.
	stallAfter = 500 * time.Millisecond
	// fullPause is how long the misses of a key whose record is full are not followed.
	fullPause = 100 * time.Millisecond
)

// queues has the readers of one rule's missing keys, and asks the Store about them. Any goroutine may use it.
type queues struct {
	rule *Rule

	mu      sync.Mutex
	byKey   map[string]*queue
	ready   []*queue
	workers int
	stalled int // round trips that are overdue
}

// queue is one key's readers on this proxy, in the order in which Redis answered them. The first gets the lease:
// on a shared connection, a later one's nil would be stuck behind the held replies. queues.mu guards it.
type queue struct {
	key     []byte
	shape   shapeID
	terms   Terms
	waiters []*waiter
	out     []*waiter // those that the question under way is about

	asking    bool // a question is under way
	isReady   bool // another is wanted
	recorded  bool // Redis has had a record of the key
	crowded   bool // two readers have been here at once
	fullUntil time.Time
	contest   *contest // nil unless a reader has met another's lease
	poll      *time.Timer
}

// decision is a waiter's verdict, which is acted on once the lock is released.
type decision struct {
	waiter *waiter
	verdict
}

type decisions []decision

func (d *decisions) add(w *waiter, v verdict) {
	if !w.settled {
		w.settled = true
		*d = append(*d, decision{w, v})
	}
}

func (d decisions) absentKeys() (keys [][]byte) {
	for _, one := range d {
		if !one.cached {
			keys = append(keys, one.waiter.queue.key)
		}
	}
	return keys
}

// carryOut goes backwards, so that a pipeline's replies are all ready when its first is, and leave in one write.
func (d decisions) carryOut() {
	for _, one := range slices.Backward(d) {
		one.waiter.hold.settle(one.waiter, one.verdict)
	}
}

func (qs *queues) add(w *waiter, terms Terms) {
	key := w.hold.misses[w.place].Key
	qs.mu.Lock()
	q := qs.byKey[string(key)]
	if qs.stalled > 0 || q != nil && qs.rule.Now().Before(q.fullUntil) {
		qs.mu.Unlock()
		w.hold.settle(w, verdict{})
		return
	}
	if q == nil {
		q = &queue{key: key, shape: w.shape}
		qs.byKey[string(key)] = q
	}
	w.queue, q.terms, q.crowded, q.waiters = q, terms, q.crowded || len(q.waiters) > 0, append(q.waiters, w)
	qs.readyLocked(q)
	qs.mu.Unlock()
}

func (qs *queues) wake(key []byte) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.byKey[string(key)]; q != nil {
		if q.contest != nil {
			q.contest.writtenHere = true
		}
		q.fullUntil = time.Time{}
		qs.readyLocked(q)
	}
}

func (qs *queues) has(key []byte) bool {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return qs.byKey[string(key)] != nil
}

func (qs *queues) holds(w *waiter) bool {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	return !w.settled && w.mode == Waits
}

// release stops holding a reader, and reports whether it was being held.
func (qs *queues) release(w *waiter) bool {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if w.settled || w.mode != Waits {
		return false
	}
	w.mode = Passes
	qs.readyLocked(w.queue)
	return true
}

// giveNil answers a reader now. It stays in its queue until its nil has been recorded.
func (qs *queues) giveNil(w *waiter) {
	var d decisions
	qs.mu.Lock()
	w.mode = IsNil
	d.add(w, verdict{window: w.queue.terms.Window})
	qs.mu.Unlock()
	d.carryOut()
}

func (qs *queues) readyLocked(q *queue) {
	if q.isReady {
		return
	}
	q.isReady = true
	if !q.asking {
		qs.enterLocked(q)
	}
}

func (qs *queues) enterLocked(q *queue) {
	qs.ready = append(qs.ready, q)
	if qs.workers < maxWorkers && len(qs.ready) == 1 {
		qs.workers++
		qs.rule.Tasks.Go(qs.work)
	}
}

// asked is a question's readers. Those from sent on wait, and only the first of them is in the question.
type asked struct {
	queue   *queue
	waiters []*waiter
	gone    []*waiter // will fill nothing, and so are left out
	sent    int
	first   bool
}

func (qs *queues) work() {
	r := qs.rule
	for {
		batch, questions := qs.take()
		if batch == nil {
			return
		}
		stop := qs.limitWait()
		if slices.ContainsFunc(batch, func(a asked) bool { return !a.first }) {
			r.pools.refresh(r.store, r.Now())
		}
		d := qs.apply(batch, r.store.Ask(questions))
		if r.LateFillTTL > 0 || r.Expect != nil {
			r.expectFills(d.absentKeys()...)
		}
		stop()
		d.carryOut()
	}
}

// take returns the next questions, or nil to end the worker.
func (qs *queues) take() (batch []asked, questions []Question) {
	qs.mu.Lock()
	defer qs.mu.Unlock()
	n := min(len(qs.ready), maxQuestions)
	if n == 0 {
		qs.workers, qs.ready = qs.workers-1, nil
		return nil, nil
	}
	batch, questions = make([]asked, n), make([]Question, n)
	for i, q := range qs.ready[:n] {
		q.asking, q.isReady = true, false
		batch[i], questions[i] = q.question()
	}
	qs.ready = qs.ready[n:]
	return batch, questions
}

// question takes the queue's readers out of it. Those that are to go on waiting are put back with the answer.
func (q *queue) question() (asked, Question) {
	a := asked{queue: q, waiters: q.waiters[:0]}
	for _, w := range q.waiters {
		if wake.Happened(w.hold.peer.Gone) {
			a.gone = append(a.gone, w)
		} else {
			a.waiters = append(a.waiters, w)
		}
	}
	a.first = !q.recorded && len(a.waiters) == 1
	q.waiters, q.recorded = nil, true
	slices.SortStableFunc(a.waiters, func(x, y *waiter) int { return waits(x) - waits(y) })
	question := Question{Key: q.key, Terms: q.terms, First: a.first}
	for _, w := range a.waiters {
		question.Readers = append(question.Readers, Reader{w.mode, w.hold.client.conn, w.hold.client.host})
		if w.mode == Waits {
			break
		}
		a.sent++
	}
	q.out = a.waiters
	if a.gone != nil {
		q.out = slices.Concat(a.waiters, a.gone)
	}
	return a, question
}

// passing returns the mode of a reader who is not to be held.
func passing(mode Mode) Mode {
	if mode == Waits {
		return Passes
	}
	return mode
}

func waits(w *waiter) int {
	if w.mode == Waits {
		return 1
	}
	return 0
}

// limitWait gives every reader nil if Redis has not answered before stop is called in time.
func (qs *queues) limitWait() (stop func()) {
	limit := stallAfter
	if !qs.rule.LearnsHold {
		limit = max(limit, qs.rule.Hold)
	}
	stalled := make(chan struct{})
	timer := time.AfterFunc(limit, func() {
		var d decisions
		qs.mu.Lock()
		qs.stalled++
		for _, q := range qs.byKey {
			for _, w := range slices.Concat(q.out, q.waiters) {
				d.add(w, verdict{})
			}
			q.waiters = nil
		}
		qs.mu.Unlock()
		close(stalled)
		d.carryOut()
	})
	return func() {
		if !timer.Stop() {
			<-stalled
			qs.mu.Lock()
			defer qs.mu.Unlock()
			qs.stalled--
		}
	}
}

// apply decides about the readers that were asked about, and says when their queues are to ask again.
func (qs *queues) apply(batch []asked, answers []Answer) decisions {
	d, now := make(decisions, 0, len(batch)), qs.rule.Now()
	qs.mu.Lock()
	defer qs.mu.Unlock()
	for i, a := range batch {
		q, answer := a.queue, answers[i]
		staying := a.decide(answer, &d)
		if answer.Err != nil {
			qs.rule.Warn("cannot keep the record of a key's misses", answer.Err)
			q.contest = nil
			for _, w := range staying {
				w.mode = passing(w.mode)
			}
		} else if !a.first {
			qs.rule.judge(q, a.waiters, staying, answer, now)
		}
		if answer.Full && answer.State == Lapsed && qs.rule.LateFillTTL == 0 {
			q.fullUntil = now.Add(fullPause)
		}
		if len(staying) > 0 {
			q.waiters = append(staying, q.waiters...)
		}
		q.asking, q.out = false, nil
		qs.scheduleLocked(q, now)
	}
	return d
}

// decide settles the readers that an answer is final for, and returns the others.
func (a asked) decide(answer Answer, d *decisions) (staying []*waiter) {
	for _, w := range a.gone {
		d.add(w, verdict{})
	}
	given := verdict{window: a.queue.terms.Window}
	for i, w := range a.waiters {
		switch {
		case answer.Lost && !w.askedAgain:
			// A nil that is counted twice only costs loads. One that is not counted could let a stale fill in.
			w.askedAgain, staying = true, append(staying, w)
		case answer.Err != nil:
			d.add(w, verdict{})
		case answer.State == Cached && w.mode != IsNil:
			d.add(w, verdict{cached: true})
		case answer.Granted && i == 0:
			d.add(w, verdict{leased: true, window: given.window})
		case answer.State != Unknown && (i < a.sent || i == a.sent && (answer.State == Lapsed || answer.State == Deleted)):
			d.add(w, given)
		case !w.settled || w.mode == IsNil:
			staying = append(staying, w)
		}
	}
	return staying
}

func (qs *queues) scheduleLocked(q *queue, now time.Time) {
	if q.poll != nil {
		q.poll.Stop()
	}
	if q.isReady || slices.ContainsFunc(q.waiters, func(w *waiter) bool { return w.mode != Waits || !w.held }) {
		q.isReady = true
		qs.ready = append(qs.ready, q) // The worker that is here will take it.
		return
	}
	pause := max(q.fullUntil.Sub(now), 0)
	if q.contest != nil {
		pause = q.contest.nextLook(now, len(q.waiters) > 0)
	}
	if len(q.waiters) == 0 && (pause == 0 || qs.rule.Tasks.Context().Err() != nil) {
		delete(qs.byKey, string(q.key))
		return
	}
	q.poll = time.AfterFunc(pause, func() {
		qs.mu.Lock()
		defer qs.mu.Unlock()
		if qs.byKey[string(q.key)] == q && qs.rule.Tasks.Context().Err() == nil {
			qs.readyLocked(q)
		}
	})
}
