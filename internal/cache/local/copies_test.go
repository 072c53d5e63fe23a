package local

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

var app = &upstream.Identity{Protocol: 2}

// bench is a set of copies whose clock moves only when it is told to.
type bench struct {
	*Copies
	t   *testing.T
	now time.Duration
}

func newBench(t *testing.T, budget int) *bench {
	b := &bench{t: t}
	b.Copies = newCopies(budget, func() time.Duration { return b.now })
	b.tracks = func(key []byte) bool { return !strings.HasPrefix(string(key), "untracked") }
	return b
}

func (b *bench) ticket(key string) *Ticket { return b.Ticket(app, []byte(key), []byte("GET "+key)) }

func (b *bench) get(key string) string {
	reply, _ := b.Get(app, []byte(key), []byte("GET "+key))
	return string(reply)
}

func (b *bench) expect(key, want string) {
	b.t.Helper()
	if got := b.get(key); got != want {
		b.t.Errorf("the copy of %s is %q, want %q", key, got, want)
	}
}

func TestACopyAnswersOnlyItsOwnQuestionAndIdentity(t *testing.T) {
	b, key := newBench(t, 1<<20), []byte("k")
	b.ticket("k").Keep([]byte("nil"), true, time.Hour)
	if reply, negative := b.Get(&upstream.Identity{Protocol: 2}, key, []byte("GET k")); string(reply) != "nil" || !negative {
		t.Errorf("an equal identity got %q, negative: %v", reply, negative)
	}
	for _, other := range []upstream.Identity{{Protocol: 3}, {Protocol: 2, DB: 1}, {Protocol: 2, Login: upstream.Login{Given: true, User: "other"}}} {
		if reply, _ := b.Get(&other, key, []byte("GET k")); reply != nil {
			t.Errorf("%+v got a copy", other)
		}
	}
	for _, request := range [][]byte{nil, []byte("STRLEN k"), []byte("GET")} {
		if reply, _ := b.Get(app, key, request); reply != nil {
			t.Errorf("%q got a copy", request)
		}
	}
}

func TestACopysLifeCountsFromItsRead(t *testing.T) {
	b := newBench(t, 1<<20)
	ticket := b.ticket("k")
	b.now = 9 * time.Second
	ticket.Keep([]byte("v"), false, 10*time.Second)
	b.expect("k", "v")
	b.now = 10 * time.Second
	b.expect("k", "")
}

func TestADropOrFlushCancelsCopiesAndRepliesUnderWay(t *testing.T) {
	for name, cancel := range map[string]func(*bench){"drop": func(b *bench) { b.Drop([]byte("k")) }, "flush": (*bench).Flush} {
		t.Run(name, func(t *testing.T) {
			b := newBench(t, 1<<20)
			b.ticket("k").Keep([]byte("old"), false, time.Hour)
			overtaken := b.ticket("k")
			cancel(b)
			b.expect("k", "")
			overtaken.Keep([]byte("old"), false, time.Hour)
			b.expect("k", "")
			b.ticket("k").Keep([]byte("new"), false, time.Hour)
			b.expect("k", "new")
		})
	}
}

func TestAKeyThatIsNotTrackedGetsNoTicket(t *testing.T) {
	if newBench(t, 1<<20).ticket("untracked") != nil {
		t.Error("it got one")
	}
}

func TestOneKeyHasBoundedCopies(t *testing.T) {
	b, key := newBench(t, 1<<20), []byte("k")
	for i := range maxCopies + 1 {
		b.Ticket(app, key, fmt.Append(nil, "HGET k ", i)).Keep([]byte("v"), false, time.Hour)
	}
	oldest, _ := b.Get(app, key, []byte("HGET k 0"))
	second, _ := b.Get(app, key, []byte("HGET k 1"))
	if oldest != nil || second == nil {
		t.Errorf("the two oldest copies are %q and %q", oldest, second)
	}
}

func TestTheBudgetHolds(t *testing.T) {
	const budget = 64 << 10
	b := newBench(t, budget)
	b.ticket("large").Keep(make([]byte, budget/8), false, time.Hour)
	b.expect("large", "")
	for i := range 500 {
		b.ticket(strconv.Itoa(i)).Keep(make([]byte, 1000), false, time.Hour)
	}
	b.byKey.CleanUp()
	if size := b.byKey.WeightedSize(); size > budget || size < budget/2 {
		t.Errorf("the copies take %d bytes", size)
	}

	b.tidy()
	if first, second := b.ticket("new"), b.ticket("new"); first != nil || second == nil {
		t.Error("with memory scarce, only a key's second read should make a copy")
	}
	b.Flush()
	b.tidy()
	if b.byKey.CleanUp(); b.byKey.WeightedSize() != 0 {
		t.Errorf("%d bytes are left after a flush", b.byKey.WeightedSize())
	}
}

func TestNoCopyIsOlderThanADropThatHasReturned(t *testing.T) {
	b := newBench(t, 1<<20)
	var stored, dropped, hits atomic.Int64
	var group sync.WaitGroup
	for seed := range uint64(4) {
		group.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 20_000 {
				if seed == 0 && random.IntN(20) == 0 {
					version := stored.Add(1)
					b.Drop([]byte("k"))
					dropped.Store(version)
				}
				floor := dropped.Load()
				if version, err := strconv.ParseInt(b.get("k"), 10, 64); err != nil {
					ticket := b.ticket("k")
					ticket.Keep(fmt.Append(nil, stored.Load()), false, time.Hour)
				} else if hits.Add(1); version < floor {
					t.Errorf("version %d was served after the drop for %d", version, floor)
					return
				}
			}
		})
	}
	group.Wait()
	if hits.Load() == 0 {
		t.Error("no read was a hit")
	}
}

func TestNoticesDropKeysAndTheOwnersOfCompanions(t *testing.T) {
	b := newBench(t, 1<<20)
	for _, key := range []string{"a", "user:42", "c"} {
		b.ticket(key).Keep([]byte("v"), false, time.Hour)
	}
	l := &listener{copies: b.Copies}
	l.Unsolicited([]byte(">2\r\n$10\r\ninvalidate\r\n*2\r\n$1\r\na\r\n$18\r\n__cp:{7486}user:42\r\n"), false)
	l.Unsolicited([]byte(">2\r\n$7\r\nmessage\r\n*1\r\n$1\r\nc\r\n"), false)
	b.expect("a", "")
	b.expect("user:42", "")
	b.expect("c", "v")
	l.Unsolicited([]byte(">2\r\n$10\r\ninvalidate\r\n_\r\n"), false)
	b.expect("c", "")
}

func TestAHitAllocatesNothing(t *testing.T) {
	b, key, request := newBench(t, 1<<20), []byte("k"), []byte("GET k")
	b.ticket("k").Keep([]byte("v"), false, time.Hour)
	if n := testing.AllocsPerRun(1000, func() { b.Get(app, key, request) }); n > 0 {
		t.Errorf("%v allocations", n)
	}
}
