package cache_test

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

const refusalRules = "rules: [{prefix: 'c:', hold: 1h, recomputable: true}]"

// A lone miss runs no script, so the delete's event is the first that Redis sees of it.
func TestTheFirstEventsKeepTheirOrderThoughRedisLacksTheScript(t *testing.T) {
	t.Parallel()
	c := proxytest.Start(t, proxytest.Standalone(t).Config+refusalRules).Dial()
	c.Must("GET c:k", "nil")
	c.Pipeline("DEL c:k", "SET c:k old", "EXISTS c:k")
	c.Expect("0", "OK", "0")
}

func TestWithdrawnRightsAbortOneWriteAtMost(t *testing.T) {
	t.Parallel()
	for _, withdrawn := range []string{"resetkeys ~c:*", "-@scripting"} {
		t.Run(withdrawn, func(t *testing.T) {
			t.Parallel()
			store := proxytest.Standalone(t)
			store.OnPrimaries(t, "ACL SETUSER app on >secret ~* +@all")
			c := proxytest.Start(t, store.Config+refusalRules).Dial()
			c.Must("AUTH app secret", "OK")
			c.Must("SET c:k first", "OK")
			store.OnPrimaries(t, "ACL SETUSER app "+withdrawn)
			// It succeeds if the proxy's memory of the rights has just expired.
			if c.Do("SET c:k second") != "OK" {
				c.Must("GET c:k", "first")
			}
			c.Must("SET c:k third", "OK")
			c.Must("GET c:k", "third")
		})
	}
}

func TestMaxLoadsHoldsForAnMGETOfBothKindsOfKeyInATransaction(t *testing.T) {
	t.Parallel()
	s := newShop(t, proxytest.Standalone(t))
	p := proxytest.Start(t, s.yaml+"  - {prefix: 'c:', hold: 1h, max_loads: 1}\n")
	p.Dial().Must("GET c:1", "nil")
	c := p.Dial()
	c.Pipeline("MULTI", "MGET row:1 c:2", "EXEC")
	c.Expect("OK", "QUEUED", "[-ERR cacheproxy: rule c:*max_loads (1)*")
}
