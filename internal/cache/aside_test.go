package cache_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

const (
	// asideForever outlasts every test, so a reply that comes at all was not held to the end.
	asideForever = "hold: 1h"

	asideFilled  = `cacheproxy_holds_total{outcome="filled"`
	asideLapsed  = `cacheproxy_holds_total{outcome="lapsed"`
	asideMisses  = "cacheproxy_misses_total"
	asideLoads   = "cacheproxy_loads_total"
	asideHolds   = "cacheproxy_holds_total"
	asideDropped = "cacheproxy_voided_fills_total"
	asidePaused  = "cacheproxy_paused_shapes"

	asideRecomputable = asideForever + ", recomputable: true"
)

// asideWorld is two proxies with one cache-aside rule, for the keys under c:.
type asideWorld struct {
	*proxytest.Store
	t         *testing.T
	a, b      *proxytest.Proxy
	greetings []string
}

// newAsideWorld gives the rule further settings. Each connection first sends greeting.
func newAsideWorld(t *testing.T, store *proxytest.Store, settings, greeting string) *asideWorld {
	config := store.Config + fmt.Sprintf("rules: [{prefix: 'c:', %s}]", settings)
	return &asideWorld{store, t, proxytest.Start(t, config), proxytest.Start(t, config), []string{greeting}}
}

// asideRun runs a scenario on one Redis and on a Cluster, in both protocols, and for a user who may not touch the proxy's own keys.
// Sentinel differs from one Redis in nothing that these rules depend on.
func asideRun(t *testing.T, settings string, scenario func(*testing.T, *asideWorld)) {
	t.Parallel()
	standalone := func(t testing.TB) *proxytest.Store { return proxytest.Standalone(t) }
	for _, run := range []struct {
		name, greeting string
		store          func(testing.TB) *proxytest.Store
	}{
		{"standalone/RESP2", "PING", standalone},
		{"standalone/confined in RESP3", "HELLO 3 AUTH app secret", standalone},
		{"cluster/RESP3", "HELLO 3", proxytest.Cluster},
		{"cluster/confined in RESP2", "AUTH app secret", proxytest.Cluster},
	} {
		t.Run(run.name, func(t *testing.T) {
			store := run.store(t)
			store.OnPrimaries(t, "ACL SETUSER app on >secret ~c:* ~other* +@all")
			scenario(t, newAsideWorld(t, store, settings, run.greeting))
		})
	}
}

func (w *asideWorld) dial(p *proxytest.Proxy) *proxytest.Conn {
	w.t.Helper()
	c := p.Dial()
	for _, greeting := range w.greetings {
		if reply := c.Do(greeting); strings.HasPrefix(reply, "-") {
			w.t.Fatalf("%s: %s", greeting, reply)
		}
	}
	return c
}

// lease returns a new connection that has been told to fill key.
func (w *asideWorld) lease(p *proxytest.Proxy, key string) *proxytest.Conn {
	w.t.Helper()
	c := w.dial(p)
	c.Must("GET "+key, "nil")
	return c
}

// miss sends reads on c, and waits until Redis has told p that their keys are missing.
func (w *asideWorld) miss(p *proxytest.Proxy, c *proxytest.Conn, reads ...string) *proxytest.Conn {
	w.t.Helper()
	want := p.Metric(asideMisses) + len(reads)
	c.Pipeline(reads...)
	testenv.Eventually(w.t, "the reads to miss", func() bool { return p.Metric(asideMisses) >= want })
	return c
}

// reader is miss on a new connection.
func (w *asideWorld) reader(p *proxytest.Proxy, reads ...string) *proxytest.Conn {
	w.t.Helper()
	return w.miss(p, w.dial(p), reads...)
}

func (w *asideWorld) sum(metric string) int { return w.a.Metric(metric) + w.b.Metric(metric) }

// counted checks a metric's sum over both proxies.
func (w *asideWorld) counted(metric string, want int) {
	w.t.Helper()
	if got := w.sum(metric); got != want {
		w.t.Errorf("%s is %d, want %d", metric, got, want)
	}
}

// direct runs a command that must succeed behind the proxies' backs.
func (w *asideWorld) direct(line string) {
	w.t.Helper()
	var args []any
	for word := range strings.FieldsSeq(line) {
		args = append(args, word)
	}
	if err := w.Direct.Do(w.t.Context(), args...).Err(); err != nil {
		w.t.Fatalf("%s: %v", line, err)
	}
}

func (w *asideWorld) life(key string) time.Duration { return w.Direct.PTTL(w.t.Context(), key).Val() }

// lives checks that key was given a TTL from lo to hi, no more than a minute ago.
func (w *asideWorld) lives(key string, lo, hi time.Duration) {
	w.t.Helper()
	if life := w.life(key); life <= lo-time.Minute || life > hi || life <= 0 {
		w.t.Errorf("%s has %v to live, want %v to %v", key, life, lo, hi)
	}
}

func asideRecord(key string) string { return aside.RecordOf([]byte(key)) }

// age makes a key's record older, since its TTL is its clock.
func (w *asideWorld) age(key string, by time.Duration) {
	w.t.Helper()
	const script = "return redis.call('PEXPIRE', KEYS[1], redis.call('PTTL', KEYS[1]) - ARGV[1])"
	if err := w.Direct.Eval(w.t.Context(), script, []string{asideRecord(key)}, by.Milliseconds()).Err(); err != nil {
		w.t.Fatal(err)
	}
}

// held returns a new connection whose GET is held, which shows in that its proxy asks about the key a second time.
func (w *asideWorld) held(p *proxytest.Proxy, key string) *proxytest.Conn {
	w.t.Helper()
	c := w.dial(p)
	w.hold(p, c, key)
	return c
}

// hold is held on a given connection, with no other reader of the key held meanwhile.
func (w *asideWorld) hold(p *proxytest.Proxy, c *proxytest.Conn, key string) {
	w.t.Helper()
	w.holdRead(p, c, "GET $", key)
}

// holdRead is hold for any read, with $ for key.
func (w *asideWorld) holdRead(p *proxytest.Proxy, c *proxytest.Conn, read, key string) {
	w.t.Helper()
	polls := make(chan struct{}, 2)
	for _, node := range w.Primaries {
		monitor := proxytest.Dial(w.t, node.Addr)
		defer monitor.Close()
		monitor.Must("MONITOR", "OK")
		go func() {
			for line, err := monitor.Frame(); err == nil; line, err = monitor.Frame() {
				if bytes.Contains(line, []byte(`lua] "PTTL" "`+key+`"`)) {
					wake.Signal(polls)
				}
			}
		}()
	}
	w.miss(p, c, asideFor(read, key))
	for range cap(polls) {
		select {
		case <-polls:
		case <-time.After(time.Minute):
			w.t.Fatalf("the read of %s is not held", key)
		}
	}
}

func asideFor(commands, key string) string { return strings.ReplaceAll(commands, "$", key) }

// asideSend sends commands that are joined by semicolons, with $ for key. It returns the last reply, and fails on any error.
func asideSend(t *testing.T, c *proxytest.Conn, commands, key string) (reply string) {
	t.Helper()
	all := strings.Split(asideFor(commands, key), ";")
	c.Pipeline(all...)
	for _, sent := range all {
		if reply = c.Receive(); strings.HasPrefix(reply, "-") {
			t.Errorf("%s: %s", sent, reply)
		}
	}
	return reply
}
