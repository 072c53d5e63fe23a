package script_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const rules = `
rules:
  - {prefix: "my:lock", lock: {}}
  - {prefix: "my:rate", limit: {rate: 5, per: 1h}}
  - {prefix: "my:page"}
`

// tour uses every added command, with plain ones between that show the order. Its keys share a slot.
var tour = [][2]string{
	{"SET my:stock{t} 10", "OK"},
	{"STOCK.TAKE my:stock{t} 1", "9"},
	{"GET my:stock{t}", "9"},
	{"stock.take my:stock{t} 2 id o", "7"},
	{"STOCK.RETURN my:stock{t} ID o", "9"},
	{"GET my:stock{t}", "9"},
	{"LOCK.ACQUIRE my:lock{t} a", "1*"},
	{"LOCK.ACQUIRE my:lock{t} b WAIT 1", "nil"},
	{"GET my:lock{t}", "a"},
	{"LOCK.EXTEND my:lock{t} a", "1"},
	{"LOCK.RELEASE my:lock{t} a", "1"},
	{"GET my:lock{t}", "nil"},
	{"RATE.TAKE my:rate{t} 2", "[1 3 0]"},
}

func takeTour(t *testing.T, store *proxytest.Store, c *proxytest.Conn) {
	t.Helper()
	store.OnPrimaries(t, "FLUSHALL")
	var commands, wants []string
	for _, step := range tour {
		commands, wants = append(commands, step[0]), append(wants, step[1])
	}
	c.Pipeline(commands...)
	c.Expect(wants...)
}

func login(t *testing.T, store *proxytest.Store, p *proxytest.Proxy, user, rights string) *proxytest.Conn {
	t.Helper()
	store.OnPrimaries(t, "ACL SETUSER "+user+" reset on >pw "+rights)
	c := p.Dial()
	c.Must("AUTH "+user+" pw", "OK")
	return c
}

// contents is every key with its value, but for the counters, which follow earlier commands in their own time.
func contents(t *testing.T, store *proxytest.Store) (all []string) {
	for _, server := range store.Primaries {
		for _, key := range server.Client().Keys(t.Context(), "*").Val() {
			if !strings.HasPrefix(key, "__cp:acked") {
				all = append(all, fmt.Sprintf("%s=%q", key, server.Client().Dump(t.Context(), key).Val()))
			}
		}
	}
	slices.Sort(all)
	return all
}

func TestCommandsKeepTheirOrderInEitherProtocolAndNeedNoLoadedScript(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config+rules).Dial()
		takeTour(t, store, c)
		store.OnPrimaries(t, "SCRIPT FLUSH")
		c.Must("HELLO 3", "[*]")
		takeTour(t, store, c)
		c.Pipeline("STOCK.TAKE my:stock{t} 99", "SET my:lock{t} x", "LOCK.ACQUIRE my:lock{t} y")
		for _, want := range []string{"_\r\n", "+OK\r\n", "_\r\n"} {
			if got, err := c.Frame(); string(got) != want {
				t.Errorf("got %q, %v, want %q", got, err, want)
			}
		}
	})
}

func TestInsideMultiCommandsAreQueued(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config+rules).Dial()
		c.Must("MULTI", "OK")
		var wants []string
		for _, step := range tour {
			c.Must(strings.Replace(step[0], "WAIT 1", "WAIT 600000", 1), "QUEUED")
			wants = append(wants, step[1])
		}
		if got := contents(t, store); got != nil {
			t.Errorf("before EXEC, Redis has %v", got)
		}
		c.Must("EXEC", "["+strings.Join(wants, " ")+"]")

		c.Pipeline("MULTI", "STOCK.TAKE my:stock{t} 1", "DISCARD", "MULTI", "STOCK.TAKE my:stock{t} 1", "STOCK.TAKE my:stock{t}", "EXEC")
		c.Expect("OK", "QUEUED", "OK", "OK", "QUEUED", "-ERR*wrong number*", "-EXECABORT*")
		c.Must("GET my:stock{t}", "9")
	})
}

func TestAUserWhoMayUseTheKeyIsServedWhateverElseItLacks(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config+rules)
		for i, rights := range []string{
			"~my:* +get +set +del +decrby +incrby",
			"~my:* +@all",
			"~* +@all -@scripting",
			"~* +@all -time -rpush -pexpiretime",
			"~* +@all", // but no channels
			"~my:* %R~__cp:* +@all",
		} {
			takeTour(t, store, login(t, store, p, fmt.Sprint("user", i), rights))
		}

		c := login(t, store, p, "unscripted", "~* +@all -eval")
		c.Pipeline("MULTI", "STOCK.TAKE my:stock{t} 1", "EXEC")
		c.Expect("OK", "-ERR cacheproxy: inside MULTI this command needs*", "-EXECABORT*")
	})
}

func TestAUserWhoMayNotUseTheKeyChangesNothing(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config+rules)
		admin := p.Dial()
		admin.Pipeline("SET my:stock 10", "STOCK.TAKE my:stock 1 ID o", "LOCK.ACQUIRE my:lock a")
		admin.Expect("OK", "9", "1*")
		before := contents(t, store)
		for i, rights := range []string{
			"~other:* ~__cp:* &* +@all",
			"%R~my:* ~__cp:* &* +@all",
			"~* &* +@all -set -setnx -del -decrby -incrby",
			"~other:* +get +set +del +decrby +incrby",
		} {
			c := login(t, store, p, fmt.Sprint("user", i), rights)
			for _, command := range []string{
				"STOCK.TAKE my:stock 1", "STOCK.TAKE my:stock 99", "STOCK.TAKE my:stock 1 ID o", "STOCK.RETURN my:stock ID o",
				"LOCK.ACQUIRE my:lock a", "LOCK.ACQUIRE my:lock2 a WAIT 600000", "LOCK.EXTEND my:lock a", "LOCK.RELEASE my:lock a",
				"SETNX my:lock2 a", "RATE.TAKE my:rate",
			} {
				c.Must(command, "-NOPERM*")
			}
		}
		if after := contents(t, store); !slices.Equal(after, before) {
			t.Errorf("Redis had %v, and has %v", before, after)
		}
	})
}

func TestRightsThatAreTakenAwayNeverStopAScriptHalfWay(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		p := proxytest.Start(t, store.Config+rules)
		c := login(t, store, p, "shop", "~* &* +@all")
		c.Pipeline("SET stock 10", "STOCK.TAKE stock 1 ID first")
		c.Expect("OK", "9")

		// The script would decrement, and then be refused the order's key.
		store.OnPrimaries(t, "ACL SETUSER shop -set")
		if reply := c.Do("STOCK.TAKE stock 1 ID second"); reply != "8" {
			if !proxytest.Matches(reply, "-NOPERM*") {
				t.Errorf("got %s", reply)
			}
			c.Must("GET stock", "9")
		}
		c.Must("STOCK.TAKE stock 1 ID second", "8")
		c.Must("GET stock", "8")

		store.OnPrimaries(t, "ACL SETUSER shop resetkeys")
		c.Must("STOCK.TAKE stock 1 ID third", "-NOPERM*")
	})
}

func TestKeysOfOtherRulesAndTheProxysOwnAreRefused(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		c := proxytest.Start(t, store.Config+rules).Dial()
		for _, command := range []string{"LOCK.ACQUIRE %s a", "STOCK.TAKE %s 1", "RATE.TAKE %s"} {
			c.Must(fmt.Sprintf(command, "my:page"), "-ERR cacheproxy: * cannot use a key under the cache-aside rule my:page*")
			c.Must(fmt.Sprintf(command, "__cp:x"), "-ERR cacheproxy: keys under __cp: are the proxy's own")
		}
		c.Must("STOCK.TAKE my:lock 1", "-ERR*under the lock rule*")
		c.Must("LOCK.STEAL my:lock", "-ERR unknown command*")
	})
}

func TestACommandWhoseReplyIsLostIsNotSentAgain(t *testing.T) {
	store := proxytest.Standalone(t)
	link := testenv.NewLink(t, store.Primaries[0].Addr)
	p := proxytest.Start(t, fmt.Sprintf("redis: {url: 'redis://%s'}", link.Addr))
	for user, rights := range map[string]string{"direct": "~* +@all", "unscripted": "~* +@all -eval"} {
		c := login(t, store, p, user, rights)
		c.Pipeline("SET stock 10", "STOCK.TAKE stock 1")
		c.Expect("OK", "9")

		// While writes are paused, the questions about rights are answered, and the take waits in Redis.
		store.OnPrimaries(t, "CLIENT PAUSE 60000 WRITE")
		c.Pipeline("STOCK.TAKE stock 1")
		store.Primaries[0].AwaitBlocked(t, "eval")
		link.CutOnReply()
		store.OnPrimaries(t, "CLIENT UNPAUSE")
		c.Expect("-ERR cacheproxy: *outcome is unknown*")
		c.Must("GET stock", "8")
	}
}

func TestNoCommandRunsBehindALostWrite(t *testing.T) {
	for _, rights := range []string{"~* +@all", "~* +@all -eval"} {
		for _, command := range []string{"STOCK.TAKE stock 1 ID o", "LOCK.ACQUIRE lock a WAIT 1000", "RATE.TAKE my:rate"} {
			store := proxytest.Standalone(t)
			c := login(t, store, proxytest.Start(t, store.Config+rules), "shop", rights)
			c.Must("SET stock 10", "OK")
			before := contents(t, store)
			store.OnPrimaries(t, "CLIENT PAUSE 60000 WRITE")
			c.Pipeline("INCR n", command)
			store.OnPrimaries(t, "CLIENT KILL ID "+store.Primaries[0].AwaitBlocked(t, "incr"))
			store.OnPrimaries(t, "CLIENT UNPAUSE")
			c.Expect("-ERR cacheproxy: *outcome is unknown*")
			if reply := c.Receive(); reply != proxytest.Closed && reply[0] != '-' {
				t.Errorf("with %s, %s gave %s", rights, command, reply)
			}
			if after := contents(t, store); !slices.Equal(after, before) {
				t.Errorf("with %s, %s left %v", rights, command, after)
			}
		}
	}
}
