package cacheaside

import "time"

// Case is something that happens to the application, and what is wanted of the proxy then.
type Case struct {
	Name  string
	Goals []Goal

	library    library
	oneAddress bool // all processes connect from the same address
	play       func(*application) []Outcome
}

// Goal limits a figure.
type Goal struct {
	Figure Figure
	Most   float64
	// OverPlain means that Most is added to the figure on plain Redis.
	OverPlain bool
	// Gain means that plain Redis misses this goal. It meets all others.
	Gain bool
	// Timed means that a slow machine misses this goal too, as it does any for Slowest.
	Timed bool
}

const ms = time.Millisecond

var (
	noError    = Goal{Figure: Errors}
	nobodyHeld = Goal{Figure: Held}
	twoLoads   = Goal{Figure: Loads, Most: 2, Gain: true}
	// A pool that raises also does so when the machine stalls. The proxy's part is to hold nobody.
	poolNeverFull = Goal{Figure: Errors, Timed: true}
	// noSlower allows for the proxy's own hop, 60 times over.
	noSlower = Goal{Figure: Slowest, Most: 0.05, OverPlain: true}

	blockingPool = library{poolSize: 5}
	raisingPool  = library{poolSize: 5, raises: true}
)

func within(d time.Duration) Goal { return Goal{Figure: Slowest, Most: d.Seconds()} }

// Cases are played under Rule alone.
var Cases = []Case{
	{Name: "a load of 50 ms", play: stampedes(50 * ms), Goals: []Goal{twoLoads, noError}},
	{Name: "a load of 500 ms", play: stampedes(500 * ms), Goals: []Goal{twoLoads, noError, within(700 * ms)}},
	{Name: "a load of 1.5 s, by redis-py", library: library{name: "redis-py"}, play: stampedes(1500 * ms),
		Goals: []Goal{twoLoads, noError, within(1700 * ms)}},
	{Name: "a load of 1.5 s, by an unnamed client with a 1 s timeout", library: library{timeout: time.Second}, play: stampedes(1500 * ms),
		Goals: []Goal{noError, nobodyHeld, noSlower}},
	{Name: "pools of 5 that block", library: blockingPool, play: stampedes(200 * ms),
		Goals: []Goal{{Figure: Loads, Most: Callers / 2, Gain: true}, noError, within(500 * ms)}},
	{Name: "pools of 5 that block, on one address", library: blockingPool, oneAddress: true, play: stampedes(200 * ms),
		Goals: []Goal{noError, noSlower}},
	{Name: "pools of 5 that raise", library: raisingPool, play: stampedes(200 * ms), Goals: []Goal{poolNeverFull, nobodyHeld}},
	{Name: "pools of 5 that raise, on one address", library: raisingPool, oneAddress: true, play: stampedes(200 * ms),
		Goals: []Goal{poolNeverFull, nobodyHeld, noSlower}},
	{Name: "other commands on a busy shared connection", library: library{shared: true}, play: busyConnections,
		Goals: []Goal{noError, nobodyHeld, {Figure: Slowest, Most: 0.02, OverPlain: true}}},
	{Name: "a hot key with a TTL of 4 s", play: hotKey,
		Goals: []Goal{{Figure: Loads, Most: 1, Gain: true}, noError, nobodyHeld, noSlower}},
	{Name: "a writer deletes and reads during a load", play: writerDuringLoad, Goals: []Goal{{Figure: Stale}, noError}},
	{Name: "16 clients on 8 keys, of which 2% commit and DEL", play: readsAndWrites, Goals: []Goal{{Figure: Stale, Gain: true}, noError}},
	{Name: "keys that nobody fills, beside a stampede", play: unfilledKeys, Goals: []Goal{nobodyHeld, twoLoads, noError, noSlower}},
	// The default jitter is a tenth. TTL rounds to a second.
	{Name: "100 rewrites that keep the TTL", play: rewrites, Goals: []Goal{{Figure: TTLLost, Most: hour.Seconds()/10 + 1}, noError}},
	{Name: "renewed locks, and INCR with EXPIRE", play: locksAndCounters, Goals: []Goal{{Figure: TTLLost}, noError}},
}
