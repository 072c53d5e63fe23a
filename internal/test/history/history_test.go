package history_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/history"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

func TestCheck(t *testing.T) {
	writes := []history.Op{
		{Write: true, Version: 2, Start: 5, End: 30}, // acknowledged after a newer one
		{Write: true, Version: 3, Start: 10, End: 20},
	}
	for name, c := range map[string]struct {
		read      history.Op
		allowance time.Duration
		stale     bool
	}{
		"during the write":         {read: history.Op{Version: 1, Start: 19, End: 50}},
		"at its acknowledgement":   {read: history.Op{Version: 1, Start: 20}},
		"just after it":            {read: history.Op{Version: 2, Start: 21}, stale: true},
		"after an older write too": {read: history.Op{Version: 2, Start: 40}, stale: true},
		"the written version":      {read: history.Op{Version: 3, Start: 40}},
		"an unacknowledged one":    {read: history.Op{Version: 4, Start: 40}},
		"another key":              {read: history.Op{Key: 1, Version: 1, Start: 40}},
		"no row":                   {read: history.Op{Key: 1}, stale: true},
		"within the allowance":     {read: history.Op{Version: 1, Start: 25}, allowance: 5},
		"past it":                  {read: history.Op{Version: 1, Start: 26}, allowance: 5, stale: true},
	} {
		if stale := history.Check(append([]history.Op{c.read}, writes...), c.allowance); (len(stale) > 0) != c.stale {
			t.Errorf("%s: the stale reads are %v", name, stale)
		}
	}
}

func TestOnlyALateFillAndThoseThatOverlapItAreUnguarded(t *testing.T) {
	const ms = time.Millisecond
	got := history.Unguarded([]history.Op{
		{Version: 3, Start: 155 * ms, End: 170 * ms}, // It overlaps only version 2.
		{Version: 1, Start: 20 * ms, End: 150 * ms},
		{Version: 2, Start: 140 * ms, End: 160 * ms},
		{Version: 4, Start: 171 * ms, End: 180 * ms},
		{Version: 5, Start: 10 * ms, End: 30 * ms}, // It has ended before any nil can expire.
		{Key: 1, Version: 2, Start: 140 * ms, End: 160 * ms},
	})
	if want := (map[history.Value]bool{{Version: 1}: true, {Version: 2}: true, {Version: 3}: true}); !maps.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func workload(db *testenv.Database) history.Workload {
	const clients = 12
	db.DB.SetMaxIdleConns(clients)
	return history.Workload{
		DB: db.DB, Seed: 1, Operations: 5000, Clients: clients, Keys: 4,
		WriteShare: 0.1, MaxLoadDelay: 5 * time.Millisecond, FaultEvery: 400,
	}
}

// threeProxies gives each proxy a link of its own to Redis and to PostgreSQL.
func threeProxies(t *testing.T, redisAddr, rule string) history.Workload {
	db := testenv.NewPostgres(t)
	w := workload(db)
	for range 3 {
		toRedis, toPostgres := testenv.NewLink(t, redisAddr), testenv.NewLink(t, db.Addr)
		config := fmt.Sprintf("redis: {url: \"redis://%s\"}\nsources: {shop: {url: %q}}\nrules:\n%s",
			toRedis.Addr, strings.Replace(db.URL, db.Addr, toPostgres.Addr, 1), rule)
		process := proxytest.StartProcess(t, config)
		w.Cuts = append(w.Cuts, toRedis.Cut, toPostgres.Cut)
		w.Servers = append(w.Servers, history.Server{Addr: process.Addr, Restart: func() (string, error) {
			process.Kill()
			process = proxytest.StartProcess(t, config)
			return process.Addr, nil
		}})
	}
	return w
}

func run(t *testing.T, w history.Workload) history.Result {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	result, err := w.Run(ctx)
	if err != nil {
		t.Fatal(err)
	}
	t.Logf("%d reads, %d of them stale and %d more from late fills; %d writes; %d failures from %d faults; %v",
		result.Reads, len(result.Stale), result.Late, result.Writes, result.Failures, result.Faults, result.Elapsed)
	return result
}

func TestNoReadIsStaleThroughKillsAndCuts(t *testing.T) {
	t.Parallel()
	for name, rule := range map[string]string{"read-through": history.Rule("shop"), "cache-aside": history.AsideRule} {
		t.Run(name, func(t *testing.T) {
			w := threeProxies(t, testenv.NewRedis(t).Addr, rule)
			w.CacheAside = rule == history.AsideRule
			result := run(t, w)
			for _, stale := range result.Stale[:min(len(result.Stale), 5)] {
				t.Error(stale)
			}
			if result.Writes == 0 || result.Reads == 0 || result.Faults == 0 || result.Failures == 0 {
				t.Error("the run lacks writes, reads, or faults that struck")
			}
		})
	}
}

// expectCaught repeats short runs until one has a stale read, since it is up to chance when the race is lost.
func expectCaught(t *testing.T, w history.Workload) {
	w.Operations, w.FaultEvery = 1000, 0
	for range 20 {
		if w.Seed++; len(run(t, w).Stale) > 0 {
			return
		}
	}
	t.Error("no read was found stale")
}

func TestPlainCacheAsideIsCaught(t *testing.T) {
	t.Parallel()
	w := workload(testenv.NewPostgres(t))
	w.CacheAside, w.Servers = true, []history.Server{{Addr: testenv.NewRedis(t).Addr}}
	expectCaught(t, w)
}

func TestProxiesWithoutTheLeaseCheckAreCaught(t *testing.T) {
	t.Parallel()
	addr, rewritten := withoutLeaseCheck(t, testenv.NewRedis(t).Addr)
	expectCaught(t, threeProxies(t, addr, history.Rule("shop")))
	if !rewritten.Load() {
		t.Errorf("no script had the lease check %q", leaseCheck)
	}
}

const leaseCheck = "redis.call('GET', companion) ~= token"

// withoutLeaseCheck relays to Redis, and takes the lease check out of the fill script on its way there.
// So Redis never learns the real script's digest, and each fill is sent again with its text.
func withoutLeaseCheck(t *testing.T, redisAddr string) (addr string, rewritten *atomic.Bool) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	rewritten = new(atomic.Bool)
	relay := func(client net.Conn) {
		defer client.Close()
		server, err := net.Dial("tcp", redisAddr)
		if err != nil {
			return
		}
		defer server.Close()
		go func() { _, _ = io.Copy(client, server) }()
		for commands := redcon.NewReader(client); err == nil; {
			var command redcon.Command
			if command, err = commands.ReadCommand(); err != nil {
				return
			}
			if args := command.Args; resp.Is(args[0], "eval") && bytes.Contains(args[1], []byte(leaseCheck)) {
				args[1] = bytes.ReplaceAll(args[1], []byte(leaseCheck), []byte("false"))
				rewritten.Store(true)
			}
			_, err = server.Write(resp.AppendCommand(nil, command.Args...))
		}
	}
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go relay(client)
		}
	}()
	return listener.Addr().String(), rewritten
}

func TestNoReadIsStaleOnAnyTopology(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		for name, c := range map[string]struct {
			proxies   int
			local     string
			allowance time.Duration
		}{
			"three proxies":            {proxies: 3},
			"one proxy with local":     {proxies: 1, local: "    local: 1h\n"},
			"three proxies with local": {proxies: 3, local: "    local: 100ms\n", allowance: 100 * time.Millisecond},
		} {
			t.Run(name, func(t *testing.T) {
				db := testenv.NewPostgres(t)
				w := workload(db)
				w.Operations, w.FaultEvery, w.WriteShare, w.Allowance = 1500, 300, 0.05, c.allowance
				var proxies []*proxytest.Proxy
				for range c.proxies {
					p := proxytest.Start(t, fmt.Sprintf("%ssources: {shop: {url: %q}}\nrules:\n%s%s", store.Config, db.URL, history.Rule("shop"), c.local))
					proxies, w.Servers = append(proxies, p), append(w.Servers, history.Server{Addr: p.Addr})
					testenv.Eventually(t, "Redis tracks", func() bool { return c.local == "" || p.Metric("cacheproxy_local_tracking") == 1 })
				}
				w.Cuts = []func(){func() { store.OnPrimaries(t, "CLIENT KILL TYPE normal") }}

				result := run(t, w)
				for _, stale := range result.Stale[:min(len(result.Stale), 5)] {
					t.Error(stale)
				}
				if result.Writes == 0 || result.Faults == 0 || c.local != "" && proxies[0].Metric("cacheproxy_local_hits_total") == 0 {
					t.Error("the run lacks writes, faults or local hits")
				}
			})
		}
	})
}
