package script_test

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestRightsAreThoseOfTheClientsDatabase_redisVersions(t *testing.T) {
	store := proxytest.Standalone(t)
	direct := proxytest.Dial(t, store.Primaries[0].Addr)
	if direct.Do("ACL SETUSER probe db=1") != "OK" {
		t.Skip("this server has no rights by database")
	}
	p := proxytest.Start(t, store.Config+`
rules:
  - {prefix: "my:lock", lock: {}}
  - {prefix: "my:rate", limit: {rate: 5, per: 1h}}
  - {prefix: "my:lock", db: 1, lock: {}}
  - {prefix: "my:rate", db: 1, limit: {rate: 5, per: 1h}}
`)
	// The first user's scripts go as that user, and the second's on its behalf.
	for user, rights := range map[string]string{"direct": "~* &* +@all", "unscripted": "~my:* +@all -eval"} {
		c := login(t, store, p, user+"-in-1", rights+" db=1")
		c.Must("SELECT 1", "OK")
		takeTour(t, store, c)
		if user == "direct" {
			c.Pipeline("MULTI", "STOCK.TAKE my:stock{t} 1", "EXEC")
			c.Expect("OK", "QUEUED", "[8]")
		}

		store.OnPrimaries(t, "ACL SETUSER "+user+" reset on >pw "+rights+" db=0")
		if err := store.Direct.Do(t.Context(), "ACL", "SETUSER", user, "(~* +@read +select db=1)").Err(); err != nil {
			t.Fatal(err)
		}
		c = p.Dial()
		c.Must("AUTH "+user+" pw", "OK")
		takeTour(t, store, c)
		direct.Pipeline("SELECT 1", "MSET my:stock 10 my:lock a")
		direct.Expect("OK", "OK")
		c.Pipeline("SELECT 1", "GET my:stock", "DECRBY my:stock 1")
		c.Expect("OK", "10", "-NOPERM*")
		for _, command := range []string{
			"STOCK.TAKE my:stock 1", "STOCK.TAKE my:stock 1 ID o", "STOCK.RETURN my:stock ID o", "RATE.TAKE my:rate",
			"LOCK.ACQUIRE my:lock2 a", "LOCK.ACQUIRE my:lock2 a WAIT 600000", "LOCK.EXTEND my:lock a", "LOCK.RELEASE my:lock a", "SETNX my:lock2 a",
		} {
			c.Must(command, "-NOPERM*")
		}
		direct.Pipeline("DBSIZE", "MGET my:stock my:lock")
		direct.Expect("2", "[10 a]")

		// The refusals have not changed how the user is served in database 0.
		c.Must("SELECT 0", "OK")
		takeTour(t, store, c)
	}
}

func TestAKeyThatIsClosedToAUserSaysNothingOfItsOthers(t *testing.T) {
	store := proxytest.Standalone(t)
	c := login(t, store, proxytest.Start(t, store.Config), "shop", "~mine ~__cp:* +@all")
	c.Pipeline("STOCK.TAKE theirs 1", "SET mine 5", "MULTI", "STOCK.TAKE mine 1", "EXEC")
	c.Expect("-NOPERM*", "OK", "OK", "QUEUED", "[4]")
}
