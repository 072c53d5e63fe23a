package derived_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// query is one rule's query. Its params are among those of keyEndings.
type query struct {
	sql, params string
	plain       bool  // it must be derived exactly
	aside       bool  // the test fills its keys, as an application would
	fault       fault // that is put into its derivation
}

// keyEndings are the keys that are read, by the rule's params.
var keyEndings = map[string][]string{
	"<p:int>":         {"1", "2", "3", "4"},
	"<s:text>":        {"x", "X", "y", "z"},
	"<p:int>:<q:int>": {"1:0", "1:1", "2:1", "2:2", "3:1"},
}

// watched is a rule, and what has become of its keys.
type watched struct {
	query
	prefix string
	direct direct
	truth  map[string]string // by key, as of the last comparison
	// Of the keys after each transaction: how many had a new result, how many had not, and how many of those were still cached.
	changed, unchanged, survived int
	stale                        []string
}

// scene is a proxy with a rule for each of some queries, all on one feed.
type scene struct {
	t       *testing.T
	db      *testenv.Database
	rules   []*watched
	deriver *spy
	log     proxytest.Log
	// proxy loads keys, and redis shows them as they are.
	proxy, redis redis.UniversalClient
	ticks        int
	canonicals   map[string]string // by value, since most results recur in every round
}

// The feed deletes keys, runs lookups and clears rules concurrently. An insert into ticks causes one of each,
// so its three keys are gone only when all three have reached that insert.
const sentinels = `
  - {prefix: "tick:key:", hold: 0, invalidate_on: [{source: db, table: ticks, key: "tick:key:<n>"}]}
  - {prefix: "tick:lookup:", hold: 0, invalidate_on: [{source: db, table: ticks, key: "tick:lookup:<n>", lookup: "SELECT n FROM ticks WHERE n = :n"}]}
  - {prefix: "tick:clear:", hold: 0, invalidate_on: [{source: db, table: ticks}]}`

func newScene(t *testing.T, d dialect, db *testenv.Database, queries []query) *scene {
	db.Exec(t, "CREATE TABLE ticks (n int PRIMARY KEY)")
	store := proxytest.Standalone(t)
	s := &scene{t: t, db: db, redis: store.Direct, deriver: newSpy(d), canonicals: map[string]string{}}
	config := fmt.Sprintf("%ssources: {db: {url: %q, timeout: 30s}}\nrules:", store.Config, db.URL)
	for i, q := range queries {
		s.rules = append(s.rules, &watched{query: q, direct: newDirect(d, db.DB, q.sql), prefix: fmt.Sprintf("r%d:", i), truth: map[string]string{}})
		settings := "ttl: 1h, load: {source: db, as: rows, query: %q}, invalidate_on: auto"
		if q.aside {
			settings = "hold: 0, invalidate_on: [{source: db, query: %q}]"
		}
		config += fmt.Sprintf("\n  - {prefix: %q, params: %q, "+settings+"}", s.rules[i].prefix, q.params, q.marked())
	}
	s.serve(proxytest.Config(t, config+sentinels))
	s.catchUp()
	s.compare("the start")
	for _, r := range s.rules {
		r.changed = 0
	}
	return s
}

func (s *scene) serve(cfg *policy.Config) {
	p, err := proxy.New(cfg, proxy.Options{Drivers: s.deriver.drivers(), Logger: slog.New(slog.NewTextHandler(&s.log, nil))})
	s.must(err)
	s.t.Cleanup(func() {
		if s.t.Failed() {
			text := s.log.String()
			s.t.Logf("the end of the proxy's log:\n%s", text[max(0, len(text)-1000):])
		}
		_ = p.Shutdown(context.Background())
	})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	go func() { _ = p.Serve(listener) }()
	s.proxy = proxytest.Client(s.t, listener.Addr().String())
	isReady := func() bool {
		response := httptest.NewRecorder()
		p.Admin().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "http://127.0.0.1/readyz", nil))
		return response.Code == http.StatusOK
	}
	// The rules are derived one after another, and there may be too many for one deadline.
	for _, r := range s.rules {
		testenv.Eventually(s.t, r.prefix+" to be derived", func() bool { return strings.Contains(s.log.String(), " rule="+r.prefix) || isReady() })
	}
	testenv.Eventually(s.t, "the proxy to be ready", isReady)
}

func (s *scene) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// catchUp waits for two sentinels in turn. The first may share a round of lookups or clears with earlier changes, and the second cannot.
func (s *scene) catchUp() {
	for range 2 {
		s.ticks++
		n := strconv.Itoa(s.ticks)
		keys := []string{"tick:key:" + n, "tick:lookup:" + n, "tick:clear:" + n}
		s.must(s.redis.MSet(s.t.Context(), keys[0], "", keys[1], "", keys[2], "").Err())
		s.db.Exec(s.t, "INSERT INTO ticks VALUES ("+n+")")
		testenv.Eventually(s.t, "the feed to pass a sentinel", func() bool {
			left, err := s.redis.Exists(s.t.Context(), keys...).Result()
			return err == nil && left == 0
		})
	}
}

// play compares after each transaction, since a later one would hide a key that it has left stale.
func (s *scene) play(d dice, tables []table) {
	for done, tries := 0, 0; done < *rounds; tries++ {
		if tries > 100**rounds {
			s.t.Fatalf("only %d transactions have committed", done)
		}
		next := anyChange
		if done%4 == 1 {
			next = bothEnds
		}
		if statements := next(d, tables); commit(s.db, statements...) {
			s.catchUp()
			s.compare(strings.Join(statements, "; "))
			done++
		}
	}
	// Either would have cleared rules, and so hidden what their entries lack.
	for _, line := range []string{"a lookup has failed", "the feed has a gap"} {
		if _, after, found := strings.Cut(s.log.String(), line); found {
			s.t.Errorf("%s%.500s", line, after)
		}
	}
}

// compare judges each key that is cached, and has the others filled.
func (s *scene) compare(after string) {
	ctx := s.t.Context()
	var keys []string
	for _, r := range s.rules {
		for _, ending := range keyEndings[r.params] {
			keys = append(keys, r.prefix+ending)
		}
	}
	cached, err := s.redis.MGet(ctx, keys...).Result()
	s.must(err)
	at, fills := 0, s.proxy.Pipeline()
	results := map[string]string{} // Rules with faults share those of the sound ones.
	for _, r := range s.rules {
		for _, ending := range keyEndings[r.params] {
			if results[r.sql+ending] == "" {
				if results[r.sql+ending], err = r.direct.ask(ending); err != nil {
					s.t.Fatalf("%s: %v", r.sql, err)
				}
			}
			key, result := keys[at], results[r.sql+ending]
			want := s.canonical(result)
			value, isCached := cached[at].(string)
			switch at++; {
			case isCached && s.canonical(value) != want:
				r.stale = append(r.stale, fmt.Sprintf("after %s\n%s is [%s], want [%s]", after, key, s.canonical(value), want))
				s.must(s.redis.Del(ctx, key).Err())
				isCached = false
			case want == r.truth[key] && isCached:
				r.survived++
			}
			if before, known := r.truth[key]; known && want == before {
				r.unchanged++
			} else {
				r.changed++
			}
			if r.truth[key] = want; !isCached && r.aside {
				fills.Set(ctx, key, result, time.Hour)
			} else if !isCached {
				fills.Get(ctx, key)
			}
		}
		if fills.Len() >= fillsAtOnce {
			s.send(fills)
		}
	}
	s.send(fills)
}

// fillsAtOnce keeps a pipeline short, since the client's read timeout is for all of its replies together.
const fillsAtOnce = 25

func (s *scene) send(fills redis.Pipeliner) {
	commands, _ := fills.Exec(s.t.Context())
	for _, c := range commands {
		if err := c.Err(); err != nil {
			s.t.Fatalf("%v: %v", c.Args(), err)
		}
	}
}

// canonical leaves out the order of the rows, and case: where a collation ignores that, MIN and DISTINCT may give either.
func (s *scene) canonical(value string) string {
	if known, ok := s.canonicals[value]; ok {
		return known
	}
	var rows []map[string]any
	s.must(json.Unmarshal([]byte(value), &rows))
	var lines []string
	for _, row := range rows {
		lines = append(lines, strings.ToLower(strings.TrimPrefix(fmt.Sprint(row), "map")))
	}
	slices.Sort(lines)
	s.canonicals[value] = strings.Join(lines, " ")
	return s.canonicals[value]
}
