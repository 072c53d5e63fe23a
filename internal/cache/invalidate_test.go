package cache_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/proxy"
)

func TestAnEmbedderInvalidatesKeysLoadsNegativeEntriesAndDependents(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		s := newShop(t, store, "local: 1h")
		s.yaml = strings.Replace(s.yaml, `"row:", `, `"row:", also_invalidate: ['page:<id>'], `, 1)
		p := s.proxy()
		c, waiting := p.Dial(), s.proxy().Dial()
		c.Pipeline("GET row:0", "SET page:1 old")
		c.Expect("nil", "OK")
		warm(t, p, c, "GET row:1", "old")
		resume := s.pausedRead(waiting, "GET row:2")
		s.db.Exec(t, "INSERT INTO items VALUES (0, '', 0); UPDATE items SET name = 'new'")

		if err := p.Invalidate(t.Context(), 0, "row:0", "row:1", "row:2"); err != nil {
			t.Fatal(err)
		}
		resume()
		waiting.Expect("old")
		c.Pipeline("GET row:1", "MGET row:0 row:2 page:1")
		c.Expect("new", "[new new nil]")
	})
}

func TestInvalidateSaysWhenItHasNotWorked(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	var source rows
	p := source.start(t, store)
	c := p.Dial()
	c.Pipeline("SET row:1 mine", "SET other kept")
	c.Expect("OK", "OK")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for _, err := range []error{p.Invalidate(t.Context(), 0, "row:1", "other"), p.Invalidate(t.Context(), 1, "row:1"), p.Invalidate(ended, 0, "row:1")} {
		if err == nil {
			t.Error("a call that should be refused returned nil")
		}
	}
	c.Must("MGET row:1 other", "[mine kept]")

	store.Primaries[0].Kill()
	if p.Invalidate(t.Context(), 0, "row:1") == nil {
		t.Error("it returned nil with Redis gone")
	}
	p.Stop()
	if err := p.Invalidate(t.Context(), 0, "row:1"); !errors.Is(err, proxy.ErrClosed) {
		t.Errorf("after Shutdown: %v", err)
	}
}

func TestAParameterCannotSpellAKeyThatIsNoCache(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	c := proxytest.Start(t, store.Config+`
rules:
  - {prefix: 'user:', params: '<name:text>', also_invalidate: ['app:<name>']}
  - {prefix: 'app:lock:', lock: {}}
  - {prefix: 'app:session:', bypass: true}`).Dial()
	store.Direct.MSet(t.Context(), "app:ada", "cached", "app:lock:1", "held", "app:session:1", "data")
	c.Pipeline("DEL user:ada user:lock:1 user:session:1", "MGET app:ada app:lock:1 app:session:1")
	c.Expect("0", "[nil held data]")
}
