package store

import (
	"bytes"
	"cmp"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// A run of a script takes no further item once it has ItemsPerRun, or bytesPerRun. Either keeps Redis busy for about a millisecond.
const ItemsPerRun, bytesPerRun = 128, 256 << 10

// Script works on several items in one run, and returns an array with an element for each.
// It may stop after any item but the first, and is then run again for the others.
type Script struct{ Text, Digest string }

// NewScript returns a script with its SHA-1 digest. It is meant for package-level variables.
func NewScript(text string) *Script { return &Script{text, redis.NewScript(text).Hash()} }

// Command returns one run, for a caller that sends it itself. With withText, Redis need not know the script.
func (s *Script) Command(withText bool, add func(*Run)) []byte {
	run := runs.Get().(*Run)
	defer run.recycle()
	run.reset()
	add(run)
	run.raw = run.raw[:0]
	run.end(s, withText)
	return bytes.Clone(run.raw)
}

// Job is a script and its items, which are numbered from 0. Those in one slot are run in that order.
type Job struct {
	Script *Script
	Shared []string // the start of ARGV in every run
	Items  int
	// Key returns a key in the item's slot.
	Key func(item int) []byte
	// Add gives a run the item's keys and arguments.
	Add func(item int, run *Run)
	// Take gets the item's element of the reply, or else the error reply to its run. It must not block, and reply is valid only during the call.
	Take func(item int, reply []byte)
	// Repeatable says that an item may run twice, so it is sent once more after a lost reply.
	// A repeatable item does not wait for a slot that is being moved: Take gets a reply for which IsMoving is true.
	Repeatable bool
}

// IsMoving reports whether a script was not run because a Cluster is moving its slot, and no node has all its keys.
func IsMoving(reply []byte) bool {
	return resp.HasCode(reply, "ASK ") || resp.HasCode(reply, "TRYAGAIN ")
}

// Runner runs jobs on the proxy's own connection. It sends EVALSHA, and falls back to EVAL after NOSCRIPT. Any goroutine may use it.
type Runner struct {
	DB
	// sharded is set once a server that poses as a single one, as Redis Cloud does, has refused keys of several slots.
	sharded atomic.Bool
}

// retry is how the refusals so far have changed the way that a job is sent.
type retry struct {
	withText bool // Redis does not know the script
	alone    bool // each item has a run of its own
	rerouted bool // the node was lost, or was the wrong one
}

// Run returns once every item has been taken. Items share a run if they share a server or, on a Cluster, a slot.
func (r *Runner) Run(job Job) {
	pending := make([]int, job.Items)
	for i := range pending {
		pending[i] = i
	}
	buffers := runs.Get().(*Run)
	defer buffers.recycle()
	for next := (retry{alone: r.sharded.Load()}); len(pending) > 0; {
		how := next
		groups := buffers.encode(job, pending, r.slots(job, pending), how)
		pending = nil
		r.send(job, how, buffers.raw, groups, func(items []int, reply []byte) {
			switch rest := resp.Contents(reply); {
			case len(rest) > 0:
				for one := []byte(nil); len(rest) > 0 && len(items) > 0; items = items[1:] {
					one, rest = resp.Cut(rest)
					job.Take(items[0], one)
				}
			case resp.HasCode(reply, "NOSCRIPT") && !how.withText:
				next.withText = true
			case len(items) > 1 && bytes.Contains(reply, []byte("CROSSSLOT")):
				next.alone = true
				r.sharded.Store(true)
			case len(items) > 1 && (IsMoving(reply) || resp.HasCode(reply, "NOPERM")):
				next.alone = true // The cause may be one key.
			case job.Repeatable && !how.rerouted && (upstream.IsLoss(reply) || resp.HasCode(reply, "MOVED ")):
				next.rerouted = true
			default:
				for ; len(items) > 0; items = items[1:] {
					job.Take(items[0], reply)
				}
			}
			pending = append(pending, items...)
		})
	}
}

// slots sorts items by their slots, and returns the slot of each by its number. Outside a Cluster it returns nil.
func (r *Runner) slots(job Job, items []int) []int {
	if !r.Redis.Clustered() {
		return nil
	}
	slots := make([]int, job.Items)
	for _, item := range items {
		slots[item] = command.Slot(job.Key(item))
	}
	slices.SortFunc(items, func(a, b int) int { return cmp.Or(slots[a]-slots[b], a-b) })
	return slots
}

func (r *Runner) send(job Job, how retry, raw []byte, groups [][]int, replied func(items []int, reply []byte)) {
	identity, first, commands := r.identity(), groups[0][0], len(groups)
	identity.Bulk = len(raw) > bytesPerRun
	take := func(reply []byte) {
		replied(groups[0], reply)
		groups = groups[1:]
	}
	if job.Repeatable && !how.rerouted {
		// This bypasses the router, which would retry a run in a moving slot for as long as redis.timeout.
		r.Redis.DoEachOn(r.Redis.PrimaryOf(job.Key(first)), identity, raw, commands, take)
	} else {
		r.Redis.DoEach(identity, raw, commands, take)
	}
}

// Run gathers the KEYS and ARGV of one run of a script.
type Run struct {
	keys, args words
	raw        []byte // the encoded commands of the runs that are complete
}

// words is a sequence of a command's arguments, encoded as bulk strings.
type words struct {
	encoded []byte
	count   int
}

func (w *words) add(word []byte) { w.encoded, w.count = redcon.AppendBulk(w.encoded, word), w.count+1 }

func (w *words) addText(word string) {
	w.encoded, w.count = redcon.AppendBulkString(w.encoded, word), w.count+1
}

// Key adds to KEYS.
func (r *Run) Key(name []byte) { r.keys.add(name) }

// KeyNamed adds to KEYS.
func (r *Run) KeyNamed(name string) { r.keys.addText(name) }

// Bytes adds to ARGV.
func (r *Run) Bytes(args ...[]byte) {
	for _, arg := range args {
		r.args.add(arg)
	}
}

// Text adds to ARGV.
func (r *Run) Text(arg string) { r.args.addText(arg) }

// Int adds to ARGV.
func (r *Run) Int(arg int64) {
	var digits [20]byte
	r.args.add(strconv.AppendInt(digits[:0], arg, 10))
}

// Bool adds 1 or 0 to ARGV.
func (r *Run) Bool(arg bool) {
	if arg {
		r.Text("1")
	} else {
		r.Text("0")
	}
}

// keptBuffer is the largest buffer that goes back to the pool. It has room for the fills of a whole batch.
const keptBuffer = 8 << 20

var runs = sync.Pool{New: func() any { return new(Run) }}

func (r *Run) recycle() {
	if cap(r.raw) <= keptBuffer {
		runs.Put(r)
	}
}

func (r *Run) reset() {
	r.keys, r.args = words{encoded: r.keys.encoded[:0]}, words{encoded: r.args.encoded[:0]}
}

// end appends the run that has been gathered to raw.
func (r *Run) end(s *Script, withText bool) {
	verb, script := "EVALSHA", s.Digest
	if withText {
		verb, script = "EVAL", s.Text
	}
	r.raw = redcon.AppendBulkString(redcon.AppendBulkString(redcon.AppendArray(r.raw, 3+r.keys.count+r.args.count), verb), script)
	r.raw = append(append(redcon.AppendBulkString(r.raw, strconv.Itoa(r.keys.count)), r.keys.encoded...), r.args.encoded...)
}

// encode leaves the runs for items in raw, and returns the items of each.
func (r *Run) encode(job Job, items, slots []int, how retry) (groups [][]int) {
	joins := func(n int) bool {
		return !how.alone && n < min(len(items), ItemsPerRun) && len(r.keys.encoded)+len(r.args.encoded) < bytesPerRun &&
			(slots == nil || slots[items[n]] == slots[items[0]])
	}
	for r.raw = r.raw[:0]; len(items) > 0; {
		r.reset()
		for _, arg := range job.Shared {
			r.Text(arg)
		}
		n := 0
		for ; n == 0 || joins(n); n++ {
			job.Add(items[n], r)
		}
		r.end(job.Script, how.withText)
		groups, items = append(groups, items[:n]), items[n:]
	}
	return groups
}
