package cache_test

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestARefusalOfOneKeyDoesNotAbortATransactionOnAnother(t *testing.T) {
	t.Parallel()
	for name, rights := range map[string]string{"a key pattern": "~hash:1* +@all", "a selector": "~hash:1* +@all (~hash:2 +hset)"} {
		t.Run(name, func(t *testing.T) {
			store := proxytest.Standalone(t)
			store.OnPrimaries(t, "ACL SETUSER app on >pw "+rights)
			c := newShop(t, store).proxy().Dial()
			c.Pipeline("AUTH app pw", "HLEN hash:1", "HSET hash:2 name mine")
			c.Expect("OK", "2", map[bool]string{false: "-NOPERM*", true: "1"}[name == "a selector"])
			c.Pipeline("MULTI", "HSET hash:1 name mine", "EXEC", "EVAL return(redis.call('hset',KEYS[1],'score',1)) 1 hash:1", "HGETALL hash:1")
			c.Expect("OK", "QUEUED", "[0]", "0", "[name mine score 1]")
			c.Pipeline("MULTI", "HSET hash:3 name mine", "EXEC")
			c.Expect("OK", "-NOPERM*", "-EXECABORT*")
		})
	}
}

func TestRightsHoldForOneDatabase_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	direct := proxytest.Dial(t, store.Primaries[0].Addr)
	if direct.Do("ACL SETUSER only on >pw db=1 ~hash:* ~count:* +@read +@write +select") != "OK" {
		t.Skip("the server has no rights for each database")
	}
	direct.Send("ACL", "SETUSER", "reader", "on", ">pw", "db=0", "~*", "+@all", "(db=1 ~* +@read +select +multi +exec)")
	direct.Expect("OK")
	s := newShop(t, store, "db: 1", "on_write: apply")
	p := s.proxy()
	reader, only := p.Dial(), p.Dial()
	reader.Pipeline("AUTH reader pw", "SELECT 1", "MGET count:0 count:1", "HLEN hash:1")
	reader.Expect("OK", "OK", "[nil 10]", "2")
	for _, write := range []string{"HSET hash:1 name x", "DEL count:0", "INCR count:1", "SET count:1 5", "ZUNIONSTORE {t}to 1 {t}board:2"} {
		reader.Pipeline(write, "MULTI", write, "EXEC")
		reader.Expect("-NOPERM*", "OK", "-NOPERM*", "-EXECABORT*")
	}
	reader.Pipeline("MGET count:0 count:1", "HGET hash:1 name")
	reader.Expect("[nil 10]", "old")
	s.expectQueries(3)

	only.Pipeline("AUTH only pw", "SELECT 1", "HSET hash:1 name mine", "INCR count:1", "HGET hash:1 name", "DEL hash:1", "HGET hash:1 name")
	only.Expect("OK", "OK", "0", "11", "mine", "1", "old")
}

// A write that its user cannot guard runs on the proxy's own connection, which knows nothing of the client's.
func TestNoWriteRunsBehindALostOne(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	addNarrowUsers(t, store)
	p, direct := newShop(t, store).proxy(), proxytest.Dial(t, store.Primaries[0].Addr)
	c := p.Dial()
	c.Pipeline("AUTH plain pw", "HLEN hash:1", "HSET hash:1 name first")
	c.Expect("OK", "2", "0")
	direct.Must("CLIENT PAUSE 60000 WRITE", "OK")
	c.Pipeline("INCR {t}n", "HSET hash:1 name second")
	store.Primaries[0].AwaitBlocked(t, "incr")
	direct.Pipeline("CLIENT KILL USER plain", "CLIENT UNPAUSE")
	direct.Expect("*", "OK")
	c.Expect(ownError, "-ERR cacheproxy: *not sent*")
	direct.Must("HGET hash:1 name", "first")
}
