package suggest_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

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
func (a application) stampedes(key string) {
	for i := range many {
		key := strings.ReplaceAll(key, "#", fmt.Sprint(i))
		a.one.Must("GET "+key, "nil")
		a.other.Must("GET "+key, "nil")
		a.one.Must("SET "+key+" v EX 300", "OK")
		a.other.Do("SET " + key + " v EX 300")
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

func TestWithNothingToGainThereAreOnlyComments(t *testing.T) {
	t.Parallel()
	app := start(t, "")
	app.suggest().says("No key without a rule has been seen")
	app.each("GET lone:#", "SETEX lone:# 60 v", "GET lone:#")
	app.each("GET thrice:#", "GET thrice:#", "GET thrice:#", "SETEX thrice:# 60 v")
	app.both("GET unfilled:#")
	s := app.suggest()
	s.says("0 of 24 loads", "No prefix would gain")
	// The rules of a later day can be appended to the same file.
	proxytest.Config(t, s.text+"rules: []\n")
}

func TestStampedesGetARule(t *testing.T) {
	t.Parallel()
	proxytest.EachTopology(t, func(t *testing.T, store *proxytest.Store) {
		app := startOn(t, store.Config)
		app.stampedes("report:#")
		s := app.suggest()
		s.says("12 of 24 loads")
		if rule := s.caches(0, "report:77"); rule.Prefix != "report:" || rule.Recomputable || strings.Contains(s.text, "against") {
			t.Errorf("%+v", rule)
		}
		if confirmed := proxytest.Config(t, strings.ReplaceAll(s.text, "# recomputable:", "recomputable:")); !confirmed.Rules[0].Recomputable {
			t.Error("uncommenting the line does not make the rule recomputable")
		}
	})
}

func TestWhatSpeaksAgainstRecomputableIsNamed(t *testing.T) {
	t.Parallel()
	for sign, commands := range map[string][]string{
		"writes that answer no miss": {"SET app:beside:# code EX 600"},
		"EXPIRE after a hit":         {"GET app:beside:#", "SET app:beside:# v", "EXPIRE app:beside:# 60", "GET app:beside:#", "EXPIRE app:beside:# 60"},
		"SET NX":                     {"SET app:beside:# owner NX PX 30000", "DEL app:beside:#"},
		"increments":                 {"INCR app:beside:#"},
		"scripts":                    {"EVAL return(1) 1 app:beside:#"},
		"as of a queue":              {"RPUSH app:beside:# job"},
		"or a lock":                  {"LOCK.ACQUIRE app:beside:# owner"},
	} {
		t.Run(sign, func(t *testing.T) {
			app := start(t, "")
			app.stampedes("app:x#")
			app.each(commands...)
			app.each("INCR elsewhere:#", "GETEX app:x# EX 60")
			s := app.suggest()
			s.says(sign, `(12, most on "app:beside:<int>")`)
			if len(s.Rules) != 1 || strings.Count(s.text, "against it") != 1 {
				t.Error("want one rule, with one sign against it")
			}
		})
	}
}

func TestTheFillsOfEachLibraryAreSeen(t *testing.T) {
	t.Parallel()
	for name, commands := range map[string][]string{
		"Django":        {"GET :1:x#", "SET :1:x# v NX EX 60"},
		"Spring":        {"GET books::x#", "SET books::x# v"},
		"Symfony":       {"MGET aB3xYz9Qw0:x#", "SETEX aB3xYz9Qw0:x# 60 v"},
		".NET":          {"HMGET Shop:x# absexp data", "EVAL redis.call('HSET',KEYS[1],'data',1) 1 Shop:x#"},
		"cache-manager": {"GET keyv::x#", "MULTI", "SET keyv::x# v PX 60000", "EXEC"},
		"Rails":         {"GET x#", "SET x# v PX 60000"},
		"Laravel":       {"GET laravel_cache_x#", "SETEX laravel_cache_x# 60 v"},
	} {
		t.Run(name, func(t *testing.T) {
			app := start(t, "")
			app.both("SELECT 1")
			app.both(commands...)
			key := strings.Fields(commands[0])[1]
			if got, want := app.suggest().caches(1, key).Prefix, strings.TrimSuffix(key, "x#"); got != want {
				t.Errorf("the prefix is %q, want %q", got, want)
			}
		})
	}
}

func TestANewRuleTakesNoKeyFromOneInForce(t *testing.T) {
	t.Parallel()
	const existing = `rules:
  - {prefix: "page:", hold: 0}
  - {prefix: "skip:", bypass: true}
  - {prefix: "shop:", params: "<name:text>:total", hold: 0}
`
	app := start(t, existing)
	for _, key := range []string{"page:#", "skip:#", "shop:item:#"} {
		app.stampedes(key)
	}
	s := app.suggest()
	s.leavesAlone("page:1", "skip:1")
	_, added, _ := strings.Cut(s.text, "\nrules:\n")
	s.Config = proxytest.Config(t, existing+added)
	if s.caches(0, "shop:item:total").Index != 2 || s.caches(0, "shop:item:1").Index != 3 {
		t.Error("a key has the wrong rule")
	}
}

func TestNoKeyReachesTheFile(t *testing.T) {
	t.Parallel()
	app := start(t, "")
	app.stampedes("page:#")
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
	if len(s.Rules) == 0 {
		t.Error("there is no rule")
	}
	for _, secret := range []string{"hunter", "swordfish", "oops", "${"} {
		if strings.Contains(s.text, secret) {
			t.Errorf("it shows %s", secret)
		}
	}
}

func TestWithAdminOffNothingIsSampled(t *testing.T) {
	t.Parallel()
	if _, text := start(t, "admin: off\n").proxy.Get("/suggest"); !strings.Contains(text, "samples nothing") {
		t.Error(text)
	}
}
