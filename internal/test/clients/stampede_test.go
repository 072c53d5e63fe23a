package clients

import (
	"bufio"
	"errors"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-redis/cache/v9"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	callers = 20
	page    = "page" // what every load computes

	holds       = "cacheproxy_holds_total"
	lapsedHolds = holds + `{outcome="lapsed"`
)

// application has all its callers want one key at once, and checks that each gets the page.
type application func(t *testing.T, addr string, load func())

// loadsOf counts an application's loads. None of them ends before Redis has seen a GET from every caller.
func loadsOf(t *testing.T, app application, server *testenv.Redis, addr, key string, callers int) int {
	monitor := proxytest.Dial(t, server.Addr)
	monitor.Must("MONITOR", "OK")
	allHaveRead := make(chan struct{})
	go func() {
		defer close(allHaveRead)
		defer monitor.Close()
		for reads := 0; reads < callers; {
			line, err := monitor.Frame()
			if err != nil {
				return // The count of loads will show it.
			}
			if strings.HasSuffix(strings.ToLower(string(line)), `"get" "`+key+"\"\r\n") {
				reads++
			}
		}
	}()
	var loads atomic.Int32
	app(t, addr, func() {
		loads.Add(1)
		<-allHaveRead
	})
	return int(loads.Load())
}

// stampede is for a program that prints "load" at each load, ends its loads when its input closes, and prints what each caller got.
func (p program) stampede(t *testing.T, addr string, load func()) {
	cmd := p(t, addr)
	gate, lines := must(cmd.StdinPipe())(t), bufio.NewScanner(must(cmd.StdoutPipe())(t))
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	var loading sync.WaitGroup
	pages := 0
	for lines.Scan() {
		switch lines.Text() {
		case "load":
			loading.Go(func() {
				load()
				_ = gate.Close()
			})
		case page:
			pages++
		}
	}
	loading.Wait()
	equal(t, "the program's failure", cmd.Wait(), nil)
	equal(t, "callers that got the page", pages, callers)
}

// together runs n callers at once, each of which must get the page.
func together(t *testing.T, n int, call func(i int) string) {
	var all sync.WaitGroup
	for i := range n {
		all.Go(func() { equal(t, "a caller's result", call(i), page) })
	}
	all.Wait()
}

// getOrSet is cache-aside by hand. It returns the value, or an error's text.
func getOrSet(t *testing.T, client redis.StringCmdable, key string, load func()) string {
	value, err := client.Get(t.Context(), key).Result()
	if errors.Is(err, redis.Nil) {
		load()
		value, err = page, client.Set(t.Context(), key, page, time.Hour).Err()
	}
	return show(value, err)
}

func goRedisPool(callers, poolSize int) application {
	return func(t *testing.T, addr string, load func()) {
		client := goRedisClient(t, &redis.Options{Addr: addr, PoolSize: poolSize})
		together(t, callers, func(int) string { return getOrSet(t, client, "page:home", load) })
	}
}

func goRedisCache(t *testing.T, addr string, load func()) {
	client := goRedisClient(t, &redis.Options{Addr: addr, PoolSize: callers})
	together(t, callers, func(int) string {
		// One Cache merges its own callers, so each caller here stands for a process.
		var value string
		err := cache.New(&cache.Options{Redis: client}).Once(&cache.Item{Key: "page:home", Value: &value, Do: func(*cache.Item) (any, error) {
			load()
			return page, nil
		}})
		return show(value, err)
	})
}

// documentedRule returns the configuration under a heading of the manual.
func documentedRule(t *testing.T, heading string) string {
	manual := must(os.ReadFile("../../../docs/cache-aside.md"))(t)
	block := regexp.MustCompile("(?s)\n### " + regexp.QuoteMeta(heading) + "\n[^#]*?```yaml\n(.*?)```").FindSubmatch(manual)
	if block == nil {
		t.Fatalf("the manual has no rule for %s", heading)
	}
	return string(block[1])
}

func TestTheDocumentedRulesStopAStampede(t *testing.T) {
	t.Parallel()
	count := strconv.Itoa(callers)
	for _, c := range []struct {
		name, rule, key string
		app             application
	}{
		{"Django", "Django", ":1:home", python("stampede.py", count).stampede},
		{"cache-manager", "cache-manager", "app::home", node("stampede.js", "cache-manager", count).stampede},
		{"ioredis on one connection", "cache-manager", "app::home", node("stampede.js", "ioredis", count).stampede},
		{"go-redis", "go-redis/cache", "page:home", goRedisPool(callers, callers)},
		{"go-redis cache", "go-redis/cache", "page:home", goRedisCache},
	} {
		t.Run(c.name, func(t *testing.T) {
			plain, server := testenv.NewRedis(t), testenv.NewRedis(t)
			equal(t, "loads on plain Redis", loadsOf(t, c.app, plain, plain.Addr, c.key, callers), callers)

			p := proxytest.Start(t, proxytest.On(server)+documentedRule(t, c.rule))
			loads := loadsOf(t, c.app, server, p.Addr, c.key, callers)
			t.Logf("%d callers made %d loads", callers, loads)
			if loads < 1 || loads > 2 {
				t.Errorf("%d loads through the proxy, want 1 or 2", loads)
			}
			equal(t, "holds that lapsed", p.Metric(lapsedHolds), 0)
		})
	}
}

func TestDjangoRefreshesAnEntryNearItsEnd(t *testing.T) {
	t.Parallel()
	server := testenv.NewRedis(t)
	django := python("stampede.py", strconv.Itoa(callers)).stampede
	django(t, server.Addr, func() {})
	must(server.Client().Expire(t.Context(), ":1:home", 25*time.Second).Result())(t)

	p := proxytest.Start(t, proxytest.On(server)+documentedRule(t, "Django"))
	equal(t, "loads", loadsOf(t, django, server, p.Addr, ":1:home", callers), 1)
	if life := server.Client().TTL(t.Context(), ":1:home").Val(); life < time.Minute {
		t.Errorf("the entry has %v to live: its SET NX did not land", life)
	}
}

func TestTwoHundredCallersOnTwoProxiesMakeOneLoad(t *testing.T) {
	t.Parallel()
	const callers = 200
	app := func(t *testing.T, addrs string, load func()) {
		pools := each(strings.Fields(addrs), func(addr string) *redis.Client { return proxytest.Client(t, addr) })
		var conns [callers]*redis.Conn
		for i := range conns {
			conns[i] = pools[i%len(pools)].Conn()
			defer conns[i].Close()
			must(conns[i].Ping(t.Context()).Result())(t)
		}
		together(t, callers, func(i int) string {
			return getOrSet(t, conns[i], "page:home", func() {
				computation := time.After(1500 * time.Millisecond)
				load()
				<-computation
			})
		})
	}
	plain, server := testenv.NewRedis(t), testenv.NewRedis(t)
	equal(t, "loads on plain Redis", loadsOf(t, app, plain, plain.Addr, "page:home", callers), callers)
	a, b := startAside(t, server, "hold: 3s"), startAside(t, server, "hold: 3s")
	equal(t, "loads through the proxies", loadsOf(t, app, server, a.Addr+" "+b.Addr, "page:home", callers), 1)
}

// startAside runs a proxy with one cache-aside rule for every key.
func startAside(t *testing.T, server *testenv.Redis, settings string) *proxytest.Proxy {
	return proxytest.Start(t, proxytest.On(server)+"rules: [{prefix: '', "+settings+"}]")
}

// hotKeyLoads counts the loads while 200 callers on a pool of 20 read a key at each of its expiries.
// age stands for the passing of the entry's hour. A load lasts until every caller has had its reply.
func hotKeyLoads(t *testing.T, addr string, age func(*redis.Client) error) int {
	const callers, poolSize = 200, 20
	client := goRedisClient(t, &redis.Options{Addr: addr, PoolSize: poolSize})
	must(client.Set(t.Context(), "hot", page, time.Hour).Result())(t)
	var loads atomic.Int32
	for range hotExpiries {
		var reading sync.WaitGroup
		reading.Add(callers)
		// Before the end comes near, a read finds nothing to do.
		equal(t, "a read in the entry's prime", getOrSet(t, client, "hot", func() { loads.Add(1) }), page)
		equal(t, "ageing the entry", age(client), nil)
		together(t, callers, func(int) string {
			answered := sync.OnceFunc(reading.Done)
			defer answered()
			return getOrSet(t, client, "hot", func() {
				loads.Add(1)
				answered()
				reading.Wait()
			})
		})
		if life := client.TTL(t.Context(), "hot").Val(); life < 50*time.Minute {
			t.Fatalf("the entry was not replaced: it has %v to live", life)
		}
	}
	return int(loads.Load())
}

const hotExpiries = 5

func TestRefreshAheadKeepsAHotKeyFromABurstLargerThanThePool(t *testing.T) {
	t.Parallel()
	expire := func(client *redis.Client) error { return client.Del(t.Context(), "hot").Err() }
	equal(t, "loads on plain Redis", hotKeyLoads(t, testenv.NewRedis(t).Addr, expire), 200*hotExpiries)

	p := startAside(t, testenv.NewRedis(t), "refresh_ahead: 10m")
	nearTheEnd := func(client *redis.Client) error { return client.Expire(t.Context(), "hot", 9*time.Minute).Err() }
	equal(t, "loads through the proxy", hotKeyLoads(t, p.Addr, nearTheEnd), hotExpiries)
	equal(t, "misses", p.Metric("cacheproxy_misses_total"), 0)
	equal(t, "holds", p.Metric(holds), 0)
}
