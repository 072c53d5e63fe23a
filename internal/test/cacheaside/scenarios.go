package cacheaside

import (
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

const (
	hour      = time.Hour
	usualLoad = 200 * ms
)

// stampede has all callers want a new key at once.
func (a *application) stampede(t *tally, key string, loadTime time.Duration) {
	together(Callers, func(caller int) {
		began := time.Now()
		_, err := a.process(caller).fetch(key, hour, func() int64 {
			t.count(Loads)
			a.sleep(loadTime)
			return 1
		})
		t.ok(err)
		t.keepLongest(Slowest, time.Since(began))
	})
}

func (a *application) stampedeOf(loadTime time.Duration) func(n int) Outcome {
	return func(n int) Outcome {
		return a.measure(func(t *tally) { a.stampede(t, a.key("item", n), loadTime) })
	}
}

func stampedes(loadTime time.Duration) func(*application) []Outcome {
	return func(a *application) []Outcome { return a.bursts(a.stampedeOf(loadTime)) }
}

// timedGet reads a key, and does not fill it.
func timedGet(t *tally, p *process, key string) {
	began := time.Now()
	_, err := p.do("GET", key)
	t.ok(err)
	t.keepLongest(Slowest, time.Since(began))
}

// busyConnections sends an unrelated GET on each connection every 10 ms, during stampedes. Only those GETs are timed.
func busyConnections(a *application) []Outcome {
	return a.bursts(func(n int) Outcome {
		var unrelated tally
		var others sync.WaitGroup
		var over atomic.Bool
		for _, p := range a.processes {
			others.Go(func() {
				for more := true; more; more = a.sleep(10*ms) && !over.Load() {
					timedGet(&unrelated, p, "unrelated")
				}
			})
		}
		outcome := a.stampedeOf(usualLoad)(n)
		over.Store(true)
		others.Wait()
		outcome[Slowest] = unrelated.outcome[Slowest]
		outcome[Errors] += unrelated.outcome[Errors]
		return outcome
	})
}

// unfilledKeys reads ten absent keys twice each, before each stampede. Only those reads are timed, and counted if held.
func unfilledKeys(a *application) []Outcome {
	const keys = 10
	return a.bursts(func(n int) Outcome {
		outcome := a.measure(func(t *tally) {
			together(keys, func(i int) {
				key := a.key("absent", n*keys+i)
				timedGet(t, a.process(i), key)
				// Half of the second reads go through the same proxy as the first.
				timedGet(t, a.process(i+1+i/2%2), key)
			})
		})
		neighbours := a.stampedeOf(usualLoad)(n)
		outcome[Loads] = neighbours[Loads]
		outcome[Errors] += neighbours[Errors]
		return outcome
	})
}

// hotKey has 30 readers read one key for 10 s. A reader's own load is not part of its time.
func hotKey(a *application) []Outcome {
	const readers, ttl, length, mostExpiries = 30, 4 * time.Second, 10 * time.Second, 3
	key := a.key("item", a.learn(a.stampedeOf(usualLoad)))
	var loading, expiries atomic.Int64
	outcome := a.measure(func(t *tally) {
		_, err := a.process(0).fetch(key, a.scaled(ttl), func() int64 { a.sleep(usualLoad); return 1 })
		t.ok(err)
		end := time.Now().Add(a.scaled(length))
		together(readers, func(reader int) {
			for a.sleep(25*ms+rand.N(50*ms)) && time.Now().Before(end) {
				began, ownLoad := time.Now(), time.Duration(0)
				_, err := a.process(reader).fetch(key, a.scaled(ttl), func() int64 {
					t.count(Loads)
					if loading.Add(1) == 1 {
						expiries.Add(1)
					}
					defer loading.Add(-1)
					loadBegan := time.Now()
					a.sleep(usualLoad)
					ownLoad = time.Since(loadBegan)
					return 1
				})
				t.ok(err)
				t.keepLongest(Slowest, time.Since(began)-ownLoad)
			}
		})
	})
	// Refreshes that come too often must not pass for expiries.
	outcome[Loads] /= float64(min(expiries.Load(), mostExpiries))
	return []Outcome{outcome}
}

// row is a row of the database.
type row struct {
	key       string
	version   atomic.Int64
	announced atomic.Int64 // the newest version whose DEL has been answered
}

func (r *row) update(t *tally, p *process) {
	version := r.version.Add(1)
	if _, err := p.do("DEL", r.key); !t.ok(err) {
		return
	}
	for old := r.announced.Load(); old < version && !r.announced.CompareAndSwap(old, version); {
		old = r.announced.Load()
	}
}

// read fetches the row. A load reads the row first, and then runs wait.
func (r *row) read(t *tally, p *process, wait func()) {
	oldest := r.announced.Load()
	version, err := p.fetch(r.key, hour, func() int64 {
		t.count(Loads)
		defer wait()
		return r.version.Load()
	})
	if t.ok(err) && version < oldest {
		t.count(Stale)
	}
}

// writerDuringLoad has three readers miss. 80 ms into their load a writer commits and deletes, and 40 ms later it reads.
// Every round counts, the first too, and each process is the writer once.
func writerDuringLoad(a *application) (outcomes []Outcome) {
	const readers = 3
	for n, writer := range a.processes {
		r := &row{key: a.key("item", n)}
		outcomes = append(outcomes, a.measure(func(t *tally) {
			// No load ends before the writer has read, however busy the machine is.
			loadBegan, loadEnds := make(chan struct{}), make(chan struct{})
			begin := sync.OnceFunc(func() { close(loadBegan) })
			together(readers+1, func(caller int) {
				if caller < readers {
					defer begin() // A reader that fails must not leave the writer waiting.
					r.read(t, a.process(caller), func() { begin(); a.sleep(usualLoad); <-loadEnds })
					return
				}
				<-loadBegan
				a.sleep(80 * ms)
				r.update(t, writer)
				a.sleep(40 * ms)
				time.AfterFunc(a.scaled(80*ms), func() { close(loadEnds) })
				r.read(t, writer, func() { a.sleep(usualLoad) })
			})
		}))
	}
	return outcomes
}

// readsAndWrites has 16 clients use 8 keys for 5 s, of which the first does not count.
func readsAndWrites(a *application) []Outcome {
	const clients, writeShare = 16, 0.02
	var rows [8]row
	for i := range rows {
		rows[i].key = a.key("item", i)
	}
	var firstSecond, later tally
	began := time.Now()
	together(clients, func(client int) {
		random := rand.New(rand.NewPCG(1, uint64(client)))
		for a.sleep(10*ms) && time.Since(began) < a.scaled(5*time.Second) {
			t, r := &later, &rows[random.IntN(len(rows))]
			if time.Since(began) < a.scaled(time.Second) {
				t = &firstSecond
			}
			if random.Float64() < writeShare {
				r.update(t, a.process(client))
			} else {
				r.read(t, a.process(client), func() { a.sleep(time.Duration(20+random.IntN(60)) * ms) })
			}
		}
	})
	later.outcome[Errors] += firstSecond.outcome[Errors]
	return []Outcome{later.outcome}
}

// checkTTL notes how much sooner than an hour after since a key expires.
func checkTTL(t *tally, p *process, key string, since time.Time) {
	left, _, err := p.number("PTTL", key)
	if err == nil && left < 0 {
		err = errors.New("the key has no TTL")
	}
	if t.ok(err) {
		// Redis counts whole milliseconds.
		t.keepLongest(TTLLost, hour-time.Duration(left+2)*ms-time.Since(since))
	}
}

// rewrites stores a key for an hour, and then 100 times with the TTL that it has left, through each proxy in turn.
func rewrites(a *application) []Outcome {
	return []Outcome{a.measure(func(t *tally) {
		key, left, began := a.key("item", 0), int64(hour.Seconds()), time.Now()
		for n := range 101 {
			_, err := a.process(n).do("SETEX", key, decimal(left), "1")
			t.ok(err)
			left, _, err = a.process(n+1).number("TTL", key)
			t.ok(err)
		}
		checkTTL(t, a.process(0), key, began)
	})}
}

// locksAndCounters begins a lock or a counter through one proxy, and gives it an hour through the other.
func locksAndCounters(a *application) []Outcome {
	a.learn(a.stampedeOf(50 * ms))
	seconds, milliseconds := decimal(int64(hour.Seconds())), decimal(hour.Milliseconds())
	return []Outcome{a.measure(func(t *tally) {
		for n := range 5 {
			lock, counter := a.key("busy", n), a.key("views", n)
			first, second := a.process(n), a.process(n+1)
			_, err := first.do("INCR", counter)
			t.ok(err)
			for _, step := range []struct {
				by      *process
				command []string
			}{
				{first, []string{"SET", lock, "1", "NX", "PX", milliseconds}},
				{second, []string{"PEXPIRE", lock, milliseconds}},
				{second, []string{"SET", lock, "1", "XX", "PX", milliseconds}},
				{second, []string{"GETEX", lock, "PX", milliseconds}},
				{first, []string{"EXPIRE", counter, seconds}},
				{second, []string{"EXPIRE", counter, seconds}},
			} {
				began := time.Now()
				_, err := step.by.do(step.command...)
				t.ok(err)
				checkTTL(t, step.by, step.command[1], began)
			}
		}
	})}
}
