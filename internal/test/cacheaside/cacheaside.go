// Package cacheaside plays an unchanged cache-aside application against plain Redis or proxies, and
// counts what it suffers. The tests and the benchmark play the same cases.
package cacheaside

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"
)

const (
	// Callers is how many miss a key together.
	Callers   = 60
	processes = 4
	// LearningBursts come before those that are judged.
	LearningBursts = 3
)

// Rule is all that the proxies are told.
func Rule(prefix string) string { return fmt.Sprintf("rules:\n  - prefix: %q\n", prefix) }

// Figure is something that is measured. Less is better.
type Figure int

// The figures. Times are in seconds.
const (
	Loads   Figure = iota // in one burst, or at one expiry
	Errors                // that callers got
	Stale                 // reads that gave an older row than one whose DEL had been answered
	Held                  // reads, by the proxies' own count
	TTLLost               // how much sooner a key expires than the application asked
	Slowest               // the longest that a caller took
	figures
)

func (f Figure) String() string {
	return [...]string{"loads", "errors", "stale reads", "held reads", "TTL lost", "slowest call"}[f]
}

// Outcome is what one burst, or one run of a case that has no bursts, came to.
type Outcome [figures]float64

// Options say where and how a case is played.
type Options struct {
	// Addrs are one Redis, or the proxies. The processes take them in turn.
	Addrs []string
	// Prefix starts every key. Runs that share a Redis need one each, since proxies keep there what they learn of a rule.
	Prefix string
	// Held returns how many reads the proxies have held so far. It is nil for plain Redis.
	Held func() (float64, error)
	// Bursts is how many are judged. With proxies, LearningBursts come first.
	Bursts int
	// PoolSlack is how long Redis may take to answer before a pool that raises counts as full.
	PoolSlack time.Duration
	// Speedup divides the cases' times, for a run whose figures mean nothing. Zero is 1.
	Speedup int
}

// Play returns the outcomes that count. Only Linux has the loopback addresses that it connects from.
func (c Case) Play(ctx context.Context, options Options) ([]Outcome, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	a := &application{Options: options, ctx: ctx}
	for i := range a.processes {
		source := net.IPv4(127, 0, 0, byte(2+i))
		// Addresses mean nothing to plain Redis, whose protected mode admits only the usual one.
		if c.oneAddress || options.Held == nil {
			source = net.IPv4(127, 0, 0, 1)
		}
		a.processes[i] = &process{library: c.library, ctx: ctx, dialer: net.Dialer{LocalAddr: &net.TCPAddr{IP: source}},
			addr: options.Addrs[i%len(options.Addrs)], slack: options.PoolSlack}
		if err := a.processes[i].open(); err != nil {
			return nil, err
		}
	}
	outcomes := c.play(a)
	return outcomes, cmp.Or(ctx.Err(), a.broken)
}

// application is one run of a case.
type application struct {
	Options
	ctx       context.Context
	processes [processes]*process
	broken    error // the figures could not be taken
}

// key returns a key under the rule. Those of one kind have one shape.
func (a *application) key(kind string, n int) string {
	return fmt.Sprintf("%s%s:%d", a.Prefix, kind, n)
}

func (a *application) process(caller int) *process { return a.processes[caller%processes] }

func (a *application) scaled(d time.Duration) time.Duration {
	return d / time.Duration(max(a.Speedup, 1))
}

// sleep reports whether the run goes on.
func (a *application) sleep(d time.Duration) bool {
	select {
	case <-time.After(a.scaled(d)):
		return true
	case <-a.ctx.Done():
		return false
	}
}

// measure returns what work has tallied, and the reads that were held meanwhile.
func (a *application) measure(work func(*tally)) Outcome {
	var t tally
	before := a.held()
	work(&t)
	t.outcome[Held] = a.held() - before
	return t.outcome
}

func (a *application) held() float64 {
	if a.Held == nil {
		return 0
	}
	n, err := a.Held()
	a.broken = cmp.Or(a.broken, err)
	return n
}

// bursts plays the bursts that proxies learn from, and returns the outcomes of the later ones.
func (a *application) bursts(burst func(n int) Outcome) (outcomes []Outcome) {
	learning := a.learn(burst)
	for n := range a.Bursts {
		outcomes = append(outcomes, burst(learning+n))
		a.sleep(betweenBursts)
	}
	return outcomes
}

const betweenBursts = 100 * time.Millisecond

func (a *application) learn(burst func(n int) Outcome) (played int) {
	for ; a.Held != nil && played < LearningBursts; played++ {
		burst(played)
		a.sleep(betweenBursts)
	}
	return played
}

// tally is an outcome that many callers add to.
type tally struct {
	mu      sync.Mutex
	outcome Outcome
}

func (t *tally) count(f Figure) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcome[f]++
}

func (t *tally) keepLongest(f Figure, d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcome[f] = max(t.outcome[f], d.Seconds())
}

// ok counts an error, and reports whether there was none.
func (t *tally) ok(err error) bool {
	if err != nil {
		t.count(Errors)
	}
	return err == nil
}

// together runs so many callers, which start at the same moment.
func together(callers int, call func(caller int)) {
	var all sync.WaitGroup
	start := make(chan struct{})
	for i := range callers {
		all.Go(func() {
			<-start
			call(i)
		})
	}
	close(start)
	all.Wait()
}

func decimal(n int64) string { return strconv.FormatInt(n, 10) }
