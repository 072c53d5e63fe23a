package suggest_test

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

// many is enough distinct keys for their words to be learned.
const many = 12

// application is two connections through a proxy.
type application struct {
	*testing.T
	proxy      *proxytest.Proxy
	one, other *proxytest.Conn
}

func start(t *testing.T, yaml string) application {
	return startOn(t, proxytest.On(testenv.NewRedis(t))+yaml)
}

func startOn(t *testing.T, yaml string) application {
	p := proxytest.Start(t, yaml)
	return application{t, p, p.Dial(), p.Dial()}
}

// each runs commands for many keys, with the key's number in place of #.
func (a application) each(commands ...string) {
	for i := range many {
		for _, command := range commands {
			if reply := a.one.Do(strings.ReplaceAll(command, "#", fmt.Sprint(i))); strings.HasPrefix(reply, "-") {
				a.Fatalf("%s: %s", command, reply)
			}
		}
	}
}

// both has both connections send each command in turn, for many keys.
func (a application) both(commands ...string) {
	for i := range many {
		for _, command := range commands {
			for _, conn := range []*proxytest.Conn{a.one, a.other} {
				if reply := conn.Do(strings.ReplaceAll(command, "#", fmt.Sprint(i))); strings.HasPrefix(reply, "-") {
					a.Fatalf("%s: %s", command, reply)
				}
			}
		}
	}
}

// stampedes has both connections miss many keys, and both fill them.
func (a application) stampedes(key, options string) {
	for i := range many {
		key := strings.ReplaceAll(key, "#", fmt.Sprint(i))
		a.one.Must("GET "+key, "nil")
		a.other.Must("GET "+key, "nil")
		a.one.Must("SET "+key+" v "+options, "OK")
		a.other.Do("SET " + key + " v " + options)
		a.other.Must("GET "+key, "v")
	}
}

// suggestion is the proposed file, loaded.
type suggestion struct {
	*testing.T
	*policy.Config
	text string
}

func (a application) suggest() suggestion {
	a.Helper()
	_, text := a.proxy.Get("/suggest")
	a.Log(text)
	return suggestion{a.T, proxytest.Config(a.T, text), text}
}

func (s suggestion) caches(db int, key string) *policy.Rule {
	s.Helper()
	rule := s.Match(db, []byte(key))
	if rule == nil || rule.Kind != policy.CacheAside {
		s.Fatalf("no cache rule for %s", key)
	}
	return rule
}

func (s suggestion) leavesAlone(keys ...string) {
	s.Helper()
	for _, key := range keys {
		if rule := s.Match(0, []byte(key)); rule != nil {
			s.Errorf("%s falls under %s", key, rule.Name)
		}
	}
}

func (s suggestion) says(phrases ...string) {
	s.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(s.text, phrase) {
			s.Errorf("it does not say %q", phrase)
		}
	}
}

func TestWithNoTrafficTheFileIsEmptyAndSaysWhy(t *testing.T) {
	start(t, "").suggest().says("No key without a rule has been seen", "rules: []")
}

func TestStampedesGetARuleWithItsEvidence(t *testing.T) {
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		app := startOn(t, store.Config)
		app.stampedes("report:#", "EX 300")
		app.one.Must("MGET report:1 report:500 report:2", "[v nil v]")
		s := app.suggest()
		s.says("All of it was counted", `"report:<int>"`, "reads: 39, misses: 25", "overlapped another: 12 ", "TTL: 5m")
		if !strings.HasSuffix(s.text, "\n  - prefix: \"report:\"\n") {
			t.Error("the rule is more than its prefix")
		}
	})
}

func TestACacheThatSuffersNothingGetsNoRule(t *testing.T) {
	app := start(t, "")
	app.each("GET lone:#", "SETEX lone:# 60 v", "GET lone:#")
	app.each("GET thrice:#", "GET thrice:#", "GET thrice:#", "SETEX thrice:# 60 v")
	app.both("GET unfilled:#")
	app.suggest().says("rules: []", `"lone:<int>": no misses overlapped`, `"thrice:<int>": no misses overlapped`, "no miss was followed by a fill")
}

func TestKeysThatAreRewrittenAfterAHitGetNoRule(t *testing.T) {
	for name, rewrite := range map[string]string{"stored again": "SETEX app:x# 7200 v", "renewed": "EXPIRE app:x# 7200"} {
		t.Run(name, func(t *testing.T) {
			app := start(t, "")
			app.stampedes("app:x#", "EX 7200") // A page's requests all miss a session that has run out.
			app.each("GET app:x#", rewrite)
			app.suggest().says("rules: []", `"app:<text>": these look like sessions`)
		})
	}
}

func TestAFewSessionsAmongEntriesOfTheSameShapeAreFound(t *testing.T) {
	app := start(t, "")
	app.stampedes("cache:x#", "EX 300")
	app.stampedes("cache:product:#", "EX 300")
	for range 3 {
		app.one.Do("GET cache:Zq81bTk0")
		app.one.Must("SETEX cache:Zq81bTk0 7200 v", "OK")
	}
	s := app.suggest()
	s.caches(0, "cache:product:1")
	s.leavesAlone("cache:Zq81bTk0", "cache:another0")
	s.says("keys beside them that look like sessions")
}

func TestAnEntryThatIsReadFarMoreThanItIsUpdatedIsNoSession(t *testing.T) {
	app := start(t, "")
	app.stampedes("user:#", "EX 300")
	app.each("GET user:#", "GET user:#", "GET user:#", "GET user:#", "SETEX user:# 300 new")
	app.suggest().caches(0, "user:1")
}

func TestParamsKeepOutALockWhereTheyCan(t *testing.T) {
	app := start(t, "")
	app.stampedes("report:#", "EX 300")
	app.one.Must("SET report:nightly owner NX PX 30000", "OK")
	s := app.suggest()
	s.caches(0, "report:77")
	s.leavesAlone("report:nightly", "report:weekly")
}

func TestKeysThatExpireTogetherGetARule(t *testing.T) {
	app := start(t, "")
	midnight := time.Now().Unix() + 3600
	for batch := range 5 {
		key := fmt.Sprintf("price:%d#", batch+1)
		app.each("GET "+key, fmt.Sprintf("SET %s v EXAT %d", key, midnight))
	}
	s := app.suggest()
	s.says("60 keys due to expire in the same second")
	s.caches(0, "price:1")
}

func TestLocksQueuesAndCountersInsideAPrefixAreBypassed(t *testing.T) {
	app := start(t, "")
	app.stampedes("app:x#", "EX 300")
	app.each("SET app:busy:# owner NX PX 30000")
	app.each("GET app:turn:#", "SET app:turn:# owner NX PX 30000", "DEL app:turn:#")
	app.each("LOCK.ACQUIRE app:fenced:# owner")
	app.each("GET app:views:#", "SET app:views:# 0", "INCR app:views:#")
	app.each("RPUSH app:mail:# job")
	app.each("GET app:session:#", "SETEX app:session:# 60 v")
	app.each("SET app:reset:# code EX 600")
	app.one.Must("SET app:only:nightly owner NX PX 30000", "OK")
	s := app.suggest()
	s.caches(0, "app:x1")
	s.leavesAlone("app:busy:99", "app:turn:99", "app:fenced:99", "app:views:99", "app:mail:99", "app:session:99", "app:reset:99", "app:only:nightly")
	s.says(`"app:busy:<int>": these look like locks`, `"app:turn:<int>": these look like locks`, "counters", "queues", "sessions", "stored data")
}

func TestALockBehindAnIDIsBypassedByItsParams(t *testing.T) {
	app := start(t, "")
	app.stampedes("user:n#", "EX 300")
	app.each("SETNX user:n#:busy owner")
	s := app.suggest()
	s.caches(0, "user:ann")
	s.leavesAlone("user:ann:busy")
}

func TestAPrefixGetsNoRuleIfALockHasTheShapeOfItsEntries(t *testing.T) {
	app := start(t, "")
	app.stampedes("cache:x#", "EX 300")
	app.one.Must("SET cache:nightly owner NX PX 30000", "OK")
	s := app.suggest()
	s.says("rules: []", "no rule can tell them from keys beside them that look like locks")
}

func TestDjango(t *testing.T) {
	app := start(t, "")
	app.stampedes(":1:x#", "NX EX 300")
	s := app.suggest()
	s.says("# nx_is_fill: true")
	if rule := s.caches(0, ":1:homepage"); rule.Prefix != ":1:" || rule.NXIsFill {
		t.Errorf("the rule is for %s, with nx_is_fill %v", rule.Prefix, rule.NXIsFill)
	}

	app.each("SET :1:import_# 1 NX EX 60") // cache.add as a lock
	s = app.suggest()
	s.leavesAlone(":1:import_99")
	s.caches(0, ":1:homepage")
	if strings.Contains(s.text, "nx_is_fill") {
		t.Error("nx_is_fill is offered for a cache that holds locks")
	}
}

func TestOtherLibraries(t *testing.T) {
	app := start(t, "")
	app.both("GET books::#", "SET books::# v")
	app.both("MGET aB3xYz9Qw0:x#", "SETEX aB3xYz9Qw0:x# 60 v")
	app.both("HMGET Shop:x# absexp data", "EVAL redis.call('HSET',KEYS[1],'data',1) 1 Shop:x#")
	app.both("GET keyv::x#", "MULTI", "SET keyv::x# v PX 60000", "EXEC")
	app.both("GET rails#x", "SET rails#x v PX 60000")
	app.each("MULTI", "PTTL tracked:#", "GET tracked:#", "EXEC", "SET tracked:# v")
	app.both("SELECT 1", "GET laravel_cache_x#", "SETEX laravel_cache_x# 60 v")
	s := app.suggest()
	for _, key := range []string{"books::99", "aB3xYz9Qw0:any", "Shop:any", "keyv::any"} {
		s.caches(0, key)
	}
	s.caches(1, "laravel_cache_any")
	s.leavesAlone("laravel_cache_any", "rails1x", "tracked:1")
	s.says("no fill brought a TTL", "no prefix that many keys share", "read inside MULTI")
}

func TestWhatARuleCoversIsLeftAlone(t *testing.T) {
	const existing = `rules:
  - {prefix: "page:", hold: 0}
  - {prefix: "skip:", bypass: true}
  - {prefix: "user:", params: "<id:int>", hold: 0}
  - {prefix: "shop:", params: "<name:text>:total", hold: 0}
`
	app := start(t, existing)
	for _, key := range []string{"page:#", "skip:#", "user:#", "user:card:#", "shop:item:#"} {
		app.stampedes(key, "EX 300")
	}
	s := app.suggest()
	s.caches(0, "user:card:1")
	s.leavesAlone("page:1", "skip:1", "user:1", "shop:item:1")
	s.says("could take keys from one that exists")
	_, added, _ := strings.Cut(s.text, "\nrules:\n")
	proxytest.Config(t, existing+added)
}

func TestNoKeyReachesTheFile(t *testing.T) {
	app := start(t, "")
	app.stampedes("page:#", "EX 300")
	app.each("GET token:hunter", "SET page:swordfish owner NX")
	for i := range many {
		for _, prefix := range []string{"x\nlisten: oops\n#:", `"${UNSET}':`, "<id:int>*:", "__cp:", "\xff\x00\u2028:"} {
			app.one.Send("GET", fmt.Sprint(prefix, i))
			app.one.Send("GET", fmt.Sprint(prefix, i))
			app.one.Expect("*", "*")
			app.one.Send("SET", fmt.Sprint(prefix, i), "v")
			app.one.Send("SET", fmt.Sprint(prefix, i), "v")
			app.one.Expect("*", "*")
		}
	}
	s := app.suggest()
	s.caches(0, "page:1")
	for _, secret := range []string{"hunter", "swordfish", "oops", "${"} {
		if strings.Contains(s.text, secret) {
			t.Errorf("it shows %s", secret)
		}
	}
}

func TestWithAdminOffNothingIsSampled(t *testing.T) {
	if _, text := start(t, "admin: off\n").proxy.Get("/suggest"); !strings.Contains(text, "samples nothing") {
		t.Error(text)
	}
}
