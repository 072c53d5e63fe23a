package lock_test

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// orders is one unsettled order, which counts how often it is paid out.
type orders struct {
	*testenv.Database
	t *testing.T
}

func newOrders(t *testing.T) orders {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE orders (id int PRIMARY KEY, payouts int NOT NULL, fence bigint NOT NULL); INSERT INTO orders VALUES (1, 0, 0)")
	return orders{db, t}
}

func (o orders) number(query string, args ...any) (n int) {
	o.t.Helper()
	if err := o.DB.QueryRow(query, args...).Scan(&n); err != nil {
		o.t.Fatal(err)
	}
	return n
}

func (o orders) payouts() int { return o.number("SELECT payouts FROM orders") }

func TestSetNXAndDelSettleAnOrderTwice(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	db, p := newOrders(t), proxytest.Start(t, store.Config)
	a, b, c := p.Dial(), p.Dial(), p.Dial()
	a.Must("SET lock:order:1 a NX PX 50", "OK")
	awaitExpiry(t, store, "lock:order:1")
	b.Must("SET lock:order:1 b NX PX 30000", "OK")
	seenByB := db.payouts()
	a.Must("DEL lock:order:1", "1")
	c.Must("SET lock:order:1 c NX PX 30000", "OK")
	for _, seen := range []int{seenByB, db.payouts()} {
		if seen == 0 {
			db.Exec(t, "UPDATE orders SET payouts = payouts + 1 WHERE id = 1")
		}
	}
	if n := db.payouts(); n != 2 {
		t.Errorf("the order was paid out %d times", n)
	}
}

func TestWithATokenAnOrderIsSettledOnceWheneverThePausedWorkerWakes(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		db, p := newOrders(t), proxytest.Start(t, store.Config)
		a, b, c := p.Dial(), p.Dial(), p.Dial()
		// A worker reads the order now, and settles it when told to.
		begin := func(token int64) (drain func()) {
			seen := db.number("UPDATE orders SET fence = $1 WHERE id = 1 AND fence <= $1 RETURNING payouts", token)
			return func() {
				if seen == 0 {
					db.Exec(t, "UPDATE orders SET payouts = payouts + 1 WHERE id = 1 AND fence = $1", token)
				}
			}
		}
		for wakesAt := range 3 {
			db.Exec(t, "UPDATE orders SET payouts = 0")
			tokenA := asToken(t, a.Do("LOCK.ACQUIRE lock:order:1 a PX 50"), 0)
			settleA := begin(tokenA)
			tokenB := asToken(t, b.Do("LOCK.ACQUIRE lock:order:1 b WAIT 20000"), tokenA)
			var settleB func()
			for i, step := range []func(){func() { settleB = begin(tokenB) }, func() { settleB() }, func() {}} {
				if i == wakesAt {
					settleA()
					a.Must("LOCK.RELEASE lock:order:1 a", "0")
					c.Must("LOCK.ACQUIRE lock:order:1 c", "nil")
				}
				step()
			}
			b.Must("LOCK.RELEASE lock:order:1 b", "1")
			if n := db.payouts(); n != 1 {
				t.Errorf("with A waking at step %d, the order was paid out %d times", wakesAt, n)
			}
		}
	})
}

type (
	lockCall  struct{ verb, owner string }
	lockState struct {
		holder string
		token  int64
	}
)

// lockModel has no expiry: the leases outlast the test.
var lockModel = porcupine.Model{
	Init: func() any { return lockState{} },
	Step: func(state, input, output any) (bool, any) {
		s, call, reply := state.(lockState), input.(lockCall), output.(string)
		holds := s.holder == call.owner
		token, _ := strconv.ParseInt(reply, 10, 64)
		switch {
		case call.verb == "ACQUIRE" && reply == "nil":
			return s.holder != "" && !holds, s
		case call.verb == "WAIT" && reply == "nil": // It may also have been behind others when the lock was free.
			return !holds, s
		case (call.verb == "ACQUIRE" || call.verb == "WAIT") && holds:
			return token == s.token, s
		case call.verb == "ACQUIRE" || call.verb == "WAIT":
			return s.holder == "" && token > s.token, lockState{call.owner, token}
		case call.verb == "RELEASE" && holds:
			return reply == "1", lockState{"", s.token}
		}
		return reply == map[bool]string{true: "1", false: "0"}[holds], s
	},
}

func TestHistoriesOnThreeProxiesAreLinearizable(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		commands := map[string]string{
			"ACQUIRE": "LOCK.ACQUIRE k %s PX 600000", "WAIT": "LOCK.ACQUIRE k %s PX 600000 WAIT 5",
			"EXTEND": "LOCK.EXTEND k %s PX 600000", "RELEASE": "LOCK.RELEASE k %s",
		}
		verbs := []string{"ACQUIRE", "WAIT", "EXTEND", "RELEASE", "RELEASE"}
		var mu sync.Mutex
		var history []porcupine.Operation
		var clock atomic.Int64
		var workers sync.WaitGroup
		var proxies []*proxytest.Proxy
		for i := range 6 {
			if i < 3 {
				proxies = append(proxies, proxytest.Start(t, store.Config))
			}
			c, random := proxies[i%3].Dial(), rand.New(rand.NewPCG(7, uint64(i)))
			workers.Go(func() {
				for n := range 200 {
					call, began := lockCall{verbs[random.IntN(len(verbs))], fmt.Sprint("w", i)}, clock.Add(1)
					if n == 199 {
						call.verb = "RELEASE"
					}
					reply := c.Do(fmt.Sprintf(commands[call.verb], call.owner))
					mu.Lock()
					history = append(history, porcupine.Operation{ClientId: i, Input: call, Call: began, Output: reply, Return: clock.Add(1)})
					mu.Unlock()
				}
			})
		}
		workers.Wait()
		if verdict := porcupine.CheckOperationsTimeout(lockModel, history, time.Minute); verdict != porcupine.Ok {
			t.Errorf("the history is %s", verdict)
		}

		// The check can fail: the same history with one release denied is illegal.
		for i, op := range history {
			if op.Input.(lockCall).verb == "RELEASE" && op.Output == "1" {
				if history[i].Output = "0"; porcupine.CheckOperations(lockModel, history) {
					t.Error("a forged history passes")
				}
				return
			}
		}
		t.Error("nobody ever held the lock")
	})
}
