package replyq_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/replyq"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

var (
	read  = &command.Spec{Name: "get", Flags: command.Shared}
	write = &command.Spec{Name: "set", Flags: command.Shared | command.Write}
)

// output is a client that reads whatever is flushed.
type output struct {
	queued, read   []byte
	paused, closed bool
}

func (o *output) Append(b []byte) {
	if !o.closed {
		o.queued = append(o.queued, b...)
	}
}
func (o *output) Len() int          { return len(o.queued) }
func (o *output) Pause(paused bool) { o.paused = paused }
func (o *output) Close()            { o.closed, o.queued = true, nil }
func (o *output) Flush() {
	if !o.paused {
		o.read, o.queued = append(o.read, o.queued...), nil
	}
}

type request struct {
	line string
	to   upstream.Receiver
}

// world is one client, its Queue and a model of a shared connection. A request is a line, which Redis echoes.
type world struct {
	feature.Client
	q      *replyq.Queue
	cmd    feature.Command
	out    output
	budget *replyq.Budget

	mu      sync.Mutex
	random  *rand.Rand
	unsent  []request
	wire    chan request
	failed  bool // as upstream.Shared: after one loss, everything fails until the route is replaced
	lossIn  int  // one request in so many is lost; 0 for none
	ran     []string
	evicted string
}

func newWorld(seed uint64, budget *replyq.Budget) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), wire: make(chan request, 4096), budget: budget}
	w.q = replyq.New(replyq.Config{
		Client: w, Command: &w.cmd, Output: &w.out, Route: w, Budget: budget,
		Disconnect: func(bool) {}, Evicted: func(setting string, _ int) { w.evicted = setting },
	})
	return w
}

func roomy() *replyq.Budget { return &replyq.Budget{PerClient: 1 << 30, Total: 1 << 30} }

func (w *world) Identity() *upstream.Identity { return nil }
func (w *world) State() feature.State         { return 0 }
func (w *world) Unblock(bool)                 {}

func (w *world) intN(n int) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.random.IntN(n)
}

func (w *world) dawdle() { time.Sleep(time.Duration(w.intN(4)*w.intN(300)) * time.Microsecond) }

func (w *world) SendBatch(batch upstream.Batch, to upstream.BatchReceiver) {
	for line := range strings.Lines(string(batch.Raw)) {
		w.unsent = append(w.unsent, request{line, to})
	}
}

func (w *world) Flush() {
	for _, r := range w.unsent {
		w.wire <- r
	}
	w.unsent = nil
}

// redis answers in order, in pieces of any size.
func (w *world) redis() {
	for r := range w.wire {
		if w.intN(3) == 0 {
			w.dawdle()
		}
		w.mu.Lock()
		wasUp := !w.failed
		w.failed = w.failed || w.lossIn > 0 && w.random.IntN(w.lossIn) == 0
		failed := w.failed
		if wasUp && (!failed || w.random.IntN(2) == 0) {
			w.ran = append(w.ran, r.line)
		}
		w.mu.Unlock()
		if failed {
			upstream.Flush(r.to.Fail(upstream.ErrOutcomeUnknown))
		} else {
			upstream.Flush(r.to.Receive([]byte(r.line)))
		}
	}
}

// Passes and Replied make a read with "miss" in it one that a feature answers later.
func (w *world) Passes(_ int, request, _ []byte) bool {
	return !bytes.Contains(request, []byte("miss"))
}

func (w *world) Replied(call feature.Call, reply []byte) []byte {
	if resp.IsError(reply) || w.Passes(0, call.Note(), reply) {
		return reply
	}
	w.finishLater(call, bytes.Clone(call.Note()))
	return nil
}

func (w *world) finishLater(call feature.Call, reply []byte) {
	go func() {
		w.dawdle()
		call.Finish(reply)
	}()
}

// dispatch does what the server does with one read from the client. Each line's first word says how.
func (w *world) dispatch(lines []string, more bool) {
	if w.q.Losses.BeginInput() {
		w.mu.Lock()
		w.failed = false
		w.mu.Unlock()
	}
	buf := []byte(strings.Join(lines, ""))
	size := len(buf)
	for _, line := range lines {
		if w.q.Stopped() {
			break
		}
		w.cmd.Raw, w.cmd.Spec, buf = buf[:len(line)], read, buf[len(line):]
		kind := strings.Fields(line)[0]
		if strings.Contains(kind, "write") {
			w.cmd.Spec = write
		}
		w.q.Begin(kind == "+muted")
		var filter feature.ReplyFilter
		if kind == "+hit" || kind == "+miss" {
			filter = w
		}
		switch err := w.q.Losses.Err(); {
		case err != nil:
			w.q.Reply(resp.Error(err))
		case kind == "+local":
			w.q.Reply([]byte(line))
		case kind == "+lonemiss":
			call := w.q.Expect(feature.Request{Hook: w, Note: []byte(line)}, false)
			w.unsent = append(w.unsent, request{line, call})
		case kind == "+lonewrite" || !w.q.Batcher.Add(0, filter, feature.KeyOf(w.cmd.Raw)):
			call := w.q.Expect(feature.Request{Raw: w.cmd.Raw}, false)
			w.unsent = append(w.unsent, request{line, call})
		}
	}
	w.q.Batcher.Send()
	w.Flush()
	w.q.EndInput(replyq.Input{Commands: len(lines), Bytes: size, More: more})
}

func (w *world) replies() []string {
	w.q.Mutex.Lock()
	defer w.q.Mutex.Unlock()
	return slices.Collect(strings.Lines(string(w.out.read)))
}

func (w *world) close() {
	w.q.Finish()
	w.q.Flush()
	w.q.Close()
	close(w.wire)
	time.Sleep(time.Second)
}

var kinds = strings.Fields("read read hit hit miss write write lonewrite local lonemiss muted")

// Promise 5 is that no write runs twice, and that no command gets another's reply. Beside it, nothing may run
// behind a lost write unless the client had read the error when it sent that.
func TestRandomSchedulesKeepTheOrderOfRepliesAndOfWrites(t *testing.T) {
	var stayed, closed int
	for seed := range uint64(3000) {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(seed, roomy())
			w.lossIn = []int{0, 20, 200}[seed%3]
			go w.redis()

			var sent, wanted []string
			heard := map[string]int{} // how many replies the client had read when it sent a line
			for range 1 + w.intN(6) {
				var lines []string
				for range 1 + w.intN([]int{2, 8, 150}[w.intN(3)]) {
					line := fmt.Sprintf("+%s %d\r\n", kinds[w.intN(len(kinds))], len(sent))
					lines, sent = append(lines, line), append(sent, line)
					if !strings.Contains(line, "muted") {
						wanted = append(wanted, line)
					}
				}
				had := len(w.replies())
				for _, line := range lines {
					heard[line] = had
				}
				streaming := w.intN(3) == 0
				w.dispatch(lines, streaming && w.intN(2) == 0)
				if w.dawdle(); !streaming {
					time.Sleep(time.Second)
				}
			}
			time.Sleep(time.Second)
			stopped := w.q.Stopped()
			w.close()

			got := w.replies()
			if len(got) > len(wanted) || len(got) < len(wanted) && !stopped {
				t.Fatalf("seed %d: %d replies to %d commands", seed, len(got), len(wanted))
			}
			for i, reply := range got {
				if reply != wanted[i] && (w.lossIn == 0 || !resp.IsOwnError([]byte(reply))) {
					t.Fatalf("seed %d: %q got %q", seed, wanted[i], reply)
				}
				if reply == wanted[i] || !strings.Contains(wanted[i], "write") {
					continue
				}
				for _, later := range sent[slices.Index(sent, wanted[i])+1:] {
					if slices.Contains(w.ran, later) && heard[later] <= i {
						t.Fatalf("seed %d: %q ran behind %q, which was lost", seed, later, wanted[i])
					}
				}
				if stopped {
					closed++
				} else {
					stayed++
				}
			}
			if !slices.IsSortedFunc(w.ran, func(a, b string) int { return slices.Index(sent, a) - slices.Index(sent, b) }) || len(slices.Compact(slices.Clone(w.ran))) < len(w.ran) {
				t.Fatalf("seed %d: Redis ran %q", seed, w.ran)
			}
			if used := w.budget.Used(); used != 0 {
				t.Fatalf("seed %d: %d bytes are still charged", seed, used)
			}
		})
	}
	if stayed == 0 || closed == 0 {
		t.Errorf("after a lost write %d clients stayed and %d were closed; the schedules should have both", stayed, closed)
	}
}

func TestTheWindowStopsAClientUntilRedisAnswers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(1, roomy())
		go w.dispatch(slices.Repeat([]string{"+read 1\r\n"}, 500), false)
		synctest.Wait()
		if n := len(w.wire); n != 32 {
			t.Errorf("%d commands were sent before the first reply", n)
		}
		go w.redis()
		time.Sleep(time.Second)
		if n := len(w.replies()); n != 500 {
			t.Errorf("%d replies", n)
		}
		w.close()
	})
}

func TestAPushStaysBehindTheReplyThatCameBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(1, roomy())
		w.cmd.Spec = read
		w.q.Begin(false)
		held := w.q.Expect(feature.Request{Hook: feature.Rewrite(func([]byte) []byte { return nil })}, false)
		held.Receive([]byte("$-1\r\n"))
		signals := held.Hold()
		w.q.Begin(false)
		w.q.Expect(feature.Request{}, false).Receive([]byte("+value\n"))
		w.q.Pushes.Add([]byte(">invalidate\n"))
		<-signals.Delaying
		held.Finish([]byte("+held\n"))
		if got := strings.Join(w.replies(), ""); got != "+held\n+value\n>invalidate\n" {
			t.Errorf("got %q", got)
		}
		w.close()
	})
}

func TestTheClientThatHoldsTheMostIsEvicted(t *testing.T) {
	budget := &replyq.Budget{PerClient: 1 << 20, Total: 1 << 20}
	large, small := newWorld(1, budget), newWorld(2, budget)
	large.q.EndInput(replyq.Input{Unfinished: 700 << 10, More: true})
	small.q.EndInput(replyq.Input{Unfinished: 400 << 10, More: true})
	if large.evicted != "total_buffer" || !large.q.Stopped() || small.q.Stopped() || budget.Used() != 400<<10 {
		t.Errorf("evicted for %q and %q, with %d bytes left", large.evicted, small.evicted, budget.Used())
	}
	small.q.EndInput(replyq.Input{Unfinished: 2 << 20, More: true})
	if small.evicted != "client_buffer" || budget.Used() != 0 {
		t.Errorf("evicted for %q, with %d bytes left", small.evicted, budget.Used())
	}
}
