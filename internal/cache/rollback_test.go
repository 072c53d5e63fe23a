package cache_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func expectFirstAnswer(t *testing.T, p *proxytest.Proxy, command, want string) {
	t.Helper()
	if got := p.FirstAnswer(command); got != want {
		t.Errorf("%s gave %s, want %s", command, got, want)
	}
}

func restart(server *testenv.Redis) {
	server.Kill()
	server.Start()
}

// overflow deletes more than the journal holds.
func overflow(c *proxytest.Conn, prefix string) {
	for i := range 20 {
		c.Must(fmt.Sprint("DEL ", prefix, i, ":", strings.Repeat("x", 1<<20)), "0")
	}
}

func TestDeletesAreRepeatedAfterARestartFromASnapshot_redisVersions(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{"by default": nil, "without INFO": {"--rename-command", "INFO", ""}} {
		t.Run(name, func(t *testing.T) {
			store := proxytest.Standalone(t, args...)
			var source rows
			source.set(0, "")
			p, direct := source.start(t, store), proxytest.Dial(t, store.Primaries[0].Addr)
			c := p.Dial()
			c.Must("MGET row:0 row:1 row:2 row:3 row:4", "[nil old old old old]")
			c.Pipeline("SET page:1 old EX 900", "SET page:2 old EX 900", "SET page:card1 old EX 900", "SET other old", "SAVE")
			c.Expect("OK", "OK", "OK", "OK", "OK")
			for id := range int64(4) {
				source.set(id, "new")
			}
			c.Pipeline("DEL row:0 row:1 page:1 user:1 other", "SET row:2 new", "MULTI", "UNLINK row:3 page:2", "EXEC")
			c.Expect("3", "OK", "OK", "QUEUED", "[2]")
			direct.Must("GET row:1", "nil")

			for range 2 {
				restart(store.Primaries[0])
				loads := source.loads.Load()
				expectFirstAnswer(t, p, "MGET row:0 row:1 row:2 row:3 row:4 page:1 page:2 page:card1 other", "[new new new new old nil nil nil old]")
				if n := source.loads.Load() - loads; n != 4 {
					t.Errorf("%d loads, want 4", n)
				}
			}
		})
	}
}

func TestADeleteUnderABarePrefixIsNeverRepeated(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	p := proxytest.Start(t, store.Config+"rules: [{prefix: 'c:'}]")
	c := p.Dial()
	const count = "EVAL return{redis.call('INCR',KEYS[1]),redis.call('EXPIREAT',KEYS[1],4000000000)} 1 c:count"
	c.Pipeline(count, "SET c:lock 1 NX EX 900", "DEL c:count c:lock", count, "SET c:lock 2 NX EX 900", "SAVE")
	c.Expect("[1 1]", "OK", "2", "[1 1]", "OK", "OK")
	restart(store.Primaries[0])
	expectFirstAnswer(t, p, "MGET c:count c:lock", "[1 2]")
}

func TestPastTheJournalsBoundTheRuleIsCleared(t *testing.T) {
	t.Parallel()
	// The clear cannot end until the test allows SCAN.
	store := proxytest.Standalone(t, strings.Fields("--user default on nopass ~* &* +@all -scan")...)
	var source rows
	p := source.start(t, store)
	c := p.Dial()
	c.Must("MGET long:1:a long:1:b long:1:c long:1:d long:2:a long:2:b row:9", "[old old old old old old old]")
	c.Pipeline("SET page:session data EX 900", "SET page:gone data EX 900", "SAVE")
	c.Expect("OK", "OK", "OK")
	source.set(1, "new")
	source.set(2, "")
	source.set(9, "unasked")
	c.Must("DEL long:1:a long:1:b long:1:c long:1:d long:2:a long:2:b page:gone", "7")
	overflow(c, "long:")
	restart(store.Primaries[0])

	expectFirstAnswer(t, p, "MGET long:1:a row:9 page:session", "[new old data]")
	c = p.Dial()
	c.Pipeline("STRLEN long:2:a", "EXISTS long:2:b", "GET long:1:b", "GETRANGE long:1:c 0 1")
	c.Expect("0", "0", "new", "ne")
	direct := proxytest.Dial(t, store.Primaries[0].Addr)
	direct.Must("GET long:1:d", "old")
	direct.Must("ACL SETUSER default +scan", "OK")
	testenv.Eventually(t, "the rule is cached again", func() bool {
		loads := source.loads.Load()
		c.Must("GET long:1:a", "new")
		return source.loads.Load() == loads
	})
	direct.Must("MGET long:1:d row:9 page:session", "[nil old data]")
}

func TestALostFlushClearsTheRule(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var source rows
	p := source.start(t, store)
	c := p.Dial()
	c.Must("GET row:1", "old")
	c.Pipeline("SAVE", "FLUSHDB")
	c.Expect("OK", "OK")
	source.set(1, "new")
	restart(store.Primaries[0])
	expectFirstAnswer(t, p, "GET row:1", "new")
}

func TestAHitThatArrivesAfterTheClearIsReadAgain(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, strings.Fields("--user default on nopass ~* &* +@all -scan")...)
	link := testenv.NewLink(t, store.Primaries[0].Addr)
	store.Config = fmt.Sprintf("redis: {url: 'redis://%s'}\n", link.Addr)
	var source rows
	p := source.start(t, store)
	c := p.Dial()
	c.Pipeline("GET row:1", "GET row:2")
	c.Expect("old", "old")
	c.Pipeline("SAVE", "FLUSHDB")
	c.Expect("OK", "OK")
	source.set(1, "new")
	restart(store.Primaries[0])
	expectFirstAnswer(t, p, "GET row:2", "old")

	slow := p.Dial()
	slow.Must("HELLO 3", "*")
	slow.Must("GET other", "nil")
	release := link.HoldRepliesAfter("HELLO")
	slow.Pipeline("GET row:1")
	link.AwaitHeld("old")
	proxytest.Dial(t, store.Primaries[0].Addr).Must("ACL SETUSER default +scan", "OK")
	c = p.Dial()
	testenv.Eventually(t, "the rule is cached again", func() bool {
		loads := source.loads.Load()
		c.Must("GET row:2", "old")
		return source.loads.Load() == loads
	})
	release()
	slow.Expect("new")
}

func TestALostConnectionRepeatsNothing(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var source rows
	p := source.start(t, store)
	p.Dial().Must("SET row:1 mine", "OK")
	store.OnPrimaries(t, "CLIENT KILL TYPE normal")
	expectFirstAnswer(t, p, "GET row:1", "mine")

	// Its first replica gives a primary a new replication ID.
	testenv.NewRedis(t, append([]string{"--replicaof"}, strings.Split(store.Primaries[0].Addr, ":")...)...)
	testenv.Eventually(t, "the replica is there", func() bool { return strings.Contains(store.Direct.Info(t.Context()).Val(), "connected_slaves:1") })
	store.OnPrimaries(t, "CLIENT KILL TYPE normal")
	expectFirstAnswer(t, p, "GET row:1", "mine")
}

func TestAFailoverRepeatsOnlyWhatTheReplicaLacks(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) *testenv.Topology{
		"sentinel": func(t *testing.T) *testenv.Topology { return testenv.NewSentinel(t, "") },
		"cluster":  func(t *testing.T) *testenv.Topology { return testenv.NewCluster(t) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := proxytest.StoreOf(t, start(t))
			var source rows
			p, primary, replica := source.start(t, store), store.Primaries[0], store.Replicas[0]
			c, lost, kept := p.Dial(), numbered("row:", 1, 30), numbered("row:", 31, 60)+" "+numbered("long:1:", 1, 30)
			overflow(c, "long:")
			c.Do("DEL " + lost + " " + kept)
			c.Do("MGET " + lost + " " + kept)
			proxytest.AwaitCounter(t, primary)
			direct := proxytest.Dial(t, primary.Addr)
			testenv.Eventually(t, "the replica is in step", func() bool {
				direct.Pipeline("PUBLISH x y", "FUNCTION FLUSH", "WAIT 1 1000")
				return direct.Receive()+direct.Receive()+direct.Receive() == "0OK1"
			})

			proxytest.Dial(t, replica.Addr).Must("CONFIG SET masterauth wrong", "OK")
			direct.Must("CLIENT KILL TYPE replica", "1")
			for id := range int64(30) {
				source.set(id+1, "new")
			}
			c.Must("DEL "+lost, "30")
			loads := source.loads.Load()
			primary.Kill()
			if store.Clustered {
				proxytest.Dial(t, replica.Addr).Must("CLUSTER FAILOVER TAKEOVER", "OK")
			}
			p.FirstAnswer("MGET " + numbered("other", 1, 30))
			expectFirstAnswer(t, p, "MGET "+lost, "["+strings.TrimSpace(strings.Repeat("new ", 30))+"]")
			p.FirstAnswer("MGET " + kept)
			if n := source.loads.Load() - loads; n != 30 {
				t.Errorf("%d loads, want one for each of the 30 lost deletes", n)
			}
		})
	}
}

func TestARestartThatLosesNothingDeletesNothing_redisVersions(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{"snapshot": nil, "AOF": {"--appendonly", "yes"}, "without INFO": {"--rename-command", "INFO", ""}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := proxytest.Standalone(t, args...)
			var source rows
			p, keys := source.start(t, store), numbered("row:", 1, 200)
			c := p.Dial()
			c.Must("FLUSHDB", "OK")
			overflow(c, "long:")
			c.Must("DEL page:1 "+keys, "0")
			c.Do("MGET " + keys)
			c.Must("SET page:1 filled", "OK")
			proxytest.AwaitCounter(t, store.Primaries[0])
			c.Must("SAVE", "OK")
			for range 2 {
				restart(store.Primaries[0])
				expectFirstAnswer(t, p, "GET page:1", "filled")
				expectFirstAnswer(t, p, "EXISTS "+keys, "200")
			}
			if n := source.loads.Load(); n != 200 {
				t.Errorf("%d loads of 200 keys", n)
			}
		})
	}
}

func TestOnlyTheDeletesAfterTheSnapshotAreRepeated(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var source rows
	p := source.start(t, store)
	c := p.Dial()
	c.Pipeline("FLUSHALL", "SET row:1 mine", "SET row:2 mine")
	c.Expect("OK", "OK", "OK")
	proxytest.AwaitCounter(t, store.Primaries[0])
	c.Pipeline("SAVE", "DEL row:2")
	c.Expect("OK", "1")
	proxytest.AwaitCounter(t, store.Primaries[0])
	restart(store.Primaries[0])
	expectFirstAnswer(t, p, "MGET row:1 row:2", "[mine old]")
}

func TestAClusterNodeThatLosesAFlushIsClearedAlone(t *testing.T) {
	t.Parallel()
	topology, err := testenv.StartCluster(false)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = topology.Close() })
	topology.NeverFailOver()
	store := proxytest.StoreOf(t, topology)
	var source rows
	p, keys, failing := source.start(t, store), numbered("row:", 1, 90), store.Primaries[0]
	c := p.Dial()
	c.Do("MGET " + keys)
	lostKeys := failing.Client().Keys(t.Context(), "row:*").Val()
	lost := int64(len(lostKeys))
	// The clear cannot end until the test allows SCAN.
	proxytest.Dial(t, store.Primaries[1].Addr).Must("ACL SETUSER default -scan", "OK")
	proxytest.Dial(t, failing.Addr).Must("SAVE", "OK")
	c.Must("FLUSHALL", "OK")
	for id := range int64(90) {
		source.set(id+1, "new")
	}
	c.Do("MGET " + keys)
	restart(failing)

	loads, all := source.loads.Load(), "["+strings.TrimSpace(strings.Repeat("new ", 90))+"]"
	expectFirstAnswer(t, p, "GET {b}", "nil")
	expectFirstAnswer(t, p, "MGET "+keys, all)
	if n := source.loads.Load() - loads; n != lost {
		t.Errorf("%d loads for the node's %d keys", n, lost)
	}

	// A node that restarts meanwhile, and loses nothing, has no part in the clear.
	proxytest.AwaitCounter(t, store.Primaries[2])
	proxytest.Dial(t, store.Primaries[2].Addr).Must("SAVE", "OK")
	restart(store.Primaries[2])
	expectFirstAnswer(t, p, "GET {a}", "nil")
	store.OnPrimaries(t, "ACL SETUSER default +scan")
	testenv.Eventually(t, "the rule is cleared", func() bool {
		loads := source.loads.Load()
		for _, key := range lostKeys {
			p.FirstAnswer("GET " + key)
		}
		return source.loads.Load() == loads
	})
	if n := int64(len(store.Primaries[1].Client().Keys(t.Context(), "row:*").Val()) + len(store.Primaries[2].Client().Keys(t.Context(), "row:*").Val())); n != 90-lost {
		t.Errorf("the other nodes have %d of their %d keys", n, 90-lost)
	}
}

func TestAKeyThatHasLeftItsRuleIsNotDeletedAgain(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var source rows
	p := source.start(t, store)
	// With no counter, every delete is in doubt.
	store.OnPrimaries(t, "ACL SETUSER default -set")
	p.Dial().Must("DEL row:1 long:1:a page:1", "0")
	if err := p.Reload(func() (*policy.Config, error) {
		return proxytest.Config(t, store.Config+"sources: {code: {custom: true}}\nrules: [{prefix: 'long:'}, {prefix: 'page:'}]"), nil
	}); err != nil {
		t.Fatal(err)
	}
	direct := proxytest.Dial(t, store.Primaries[0].Addr)
	direct.Pipeline("MSET row:1 data long:1:a data page:1 data", "SAVE")
	direct.Expect("OK", "OK")
	restart(store.Primaries[0])
	expectFirstAnswer(t, p, "MGET row:1 long:1:a page:1", "[data data data]")
}
