package source

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) {
	// These tests often wait for a server, so more run at once than there are cores. The command line can still say otherwise.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	os.Exit(testenv.Main(m))
}

// setup is a configuration of one source, "shop", and one rule, for keys under "k:".
type setup struct {
	url     string
	custom  backend.Loader
	limits  string // more settings of the source
	params  string // default <id:int>
	query   string
	batch   string
	as      string // default json
	others  int    // how many more rules like it, for keys under "k1:", "k2:" and so on
	timeout string // default 5m, so that even a batch, which gets a sixteenth, has time on a busy machine
}

// fixture is an open setup.
type fixture struct {
	t        *testing.T
	registry *Registry
	sources  *Set
	rule     *policy.Rule
	rules    []*policy.Rule
}

func (s setup) config(t *testing.T) *policy.Config {
	t.Helper()
	source, load := "custom: true", ""
	if s.url != "" {
		source, load = fmt.Sprintf("url: %q", s.url), fmt.Sprintf(", query: %q, as: %s", s.query, cmp.Or(s.as, "json"))
	}
	if s.batch != "" {
		load += fmt.Sprintf(", batch_query: %q", s.batch)
	}
	file := fmt.Appendf(nil, "sources:\n  shop: {%s, timeout: %s, %s}\nrules:\n",
		source, cmp.Or(s.timeout, "5m"), cmp.Or(s.limits, "max_concurrent: 16"))
	for i := range 1 + s.others {
		prefix := strings.Replace(fmt.Sprintf("k%d:", i), "k0", "k", 1)
		file = fmt.Appendf(file, "  - {prefix: %q, params: %q, ttl: 1m, load: {source: shop%s}}\n", prefix, cmp.Or(s.params, "<id:int>"), load)
	}
	cfg, err := policy.Parse("test.yaml", file)
	must(t, err)
	return cfg
}

func (s setup) open(t *testing.T) fixture {
	t.Helper()
	cfg, custom := s.config(t), map[string]backend.Loader{}
	if s.custom != nil {
		custom["shop"] = s.custom
	}
	return openConfig(t, cfg, custom)
}

func openConfig(t *testing.T, cfg *policy.Config, custom map[string]backend.Loader) fixture {
	t.Helper()
	registry := newRegistry(custom)
	t.Cleanup(registry.Close)
	return activate(t, registry, cfg)
}

func activate(t *testing.T, registry *Registry, cfg *policy.Config) fixture {
	t.Helper()
	sources, err := registry.Open(cfg)
	must(t, err)
	registry.Activate(sources)
	return fixture{t, registry, sources, cfg.Rules[0], cfg.Rules}
}

// openWith puts a driver in place of the one for the setup's URL.
func (s setup) openWith(t *testing.T, driver backend.Driver) fixture {
	t.Helper()
	cfg := s.config(t)
	registry := NewRegistry(nil, map[policy.Driver]backend.Driver{cfg.Sources["shop"].Driver: driver}, slog.New(slog.DiscardHandler))
	t.Cleanup(registry.Close)
	return activate(t, registry, cfg)
}

func newRegistry(custom map[string]backend.Loader) *Registry {
	return NewRegistry(custom, nil, slog.New(slog.DiscardHandler))
}

// other is the same source, seen through another of its rules.
func (f fixture) other(n int) fixture {
	f.rule = f.rules[n]
	return f
}

func (f fixture) stats() Stats { return f.sources.Stats()[0] }

func (f fixture) request(id string) backend.Request {
	key := f.rule.Prefix + id
	return backend.Request{Key: key, Args: f.rule.Args([]byte(key))}
}

func (f fixture) load(ctx context.Context, id string) (string, error) {
	value, err := f.sources.Loader(f.rule).Load(ctx, f.request(id))
	return spell(value), err
}

// spell gives a hash or a sorted set as "name=value name=value ".
func spell(value backend.Value) string {
	text := slices.Clone(value.Bytes)
	for _, field := range value.Fields {
		text = fmt.Appendf(text, "%s=%s ", field.Name, field.Value)
	}
	for _, member := range value.Members {
		text = fmt.Appendf(text, "%s=%v ", member.Name, member.Score)
	}
	return string(text)
}

// whileQueued holds every slot until start has begun its loads and n are queued, so that they meet.
func (f fixture) whileQueued(n int, start func()) {
	share := f.sources.loaders[f.rule].share
	for range share.of.size {
		share.acquire(f.t.Context())
		defer share.release()
	}
	start()
	testenv.Eventually(f.t, "the loads to queue", func() bool { return f.stats().Queued == n })
}

// seemQuick makes the rule's next batch as large as if its query had been quick so far.
func (f fixture) seemQuick() {
	if sql, ok := f.sources.loaders[f.rule].single.(*sqlLoader); ok {
		sql.timeKeys(1e9, time.Now())
	}
}

// atOnce starts the loads of ids in one call, so that they can share a batch.
func (f fixture) atOnce(ids ...string) []answer {
	f.seemQuick()
	return f.startAll(ids...)()
}

func (f fixture) startAll(ids ...string) (await func() []answer) {
	var loads []Load
	for _, id := range ids {
		loads = append(loads, Load{f.request(id), make(waiter, 1)})
	}
	f.sources.Loader(f.rule).Start(f.t.Context(), loads...)
	return func() (answers []answer) {
		for _, load := range loads {
			answers = append(answers, <-load.Asker.(waiter))
		}
		return answers
	}
}

// together checks that ids, loaded at once, get what each gets alone, and counts the queries for that.
func (f fixture) together(ids ...string) (queries int) {
	f.t.Helper()
	before := f.stats().Queries
	answers := f.atOnce(ids...)
	queries = int(f.stats().Queries - before)
	for i, id := range ids {
		if got, alone := fmt.Sprint(spell(answers[i].value), answers[i].err), fmt.Sprint(f.load(f.t.Context(), id)); got != alone {
			f.t.Errorf("%s, key %s: got %s in a batch, and %s alone", f.rule.Load.Query.SQL, id, got, alone)
		}
	}
	return queries
}

func (f fixture) batches(wantQueries int, ids ...string) {
	f.t.Helper()
	if n := f.together(ids...); n != wantQueries {
		f.t.Errorf("%s: %d keys took %d queries, want %d", f.rule.Load.Query.SQL, len(ids), n, wantQueries)
	}
}

// start begins a load, and returns where its error will arrive.
func (f fixture) start(ctx context.Context, id string) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := f.load(ctx, id)
		done <- err
	}()
	return done
}

func (f fixture) gives(id, want string) {
	f.t.Helper()
	if got, err := f.load(f.t.Context(), id); err != nil || got != want {
		f.t.Errorf("key %q: got %s, %v; want %s", id, got, err, want)
	}
}

func (f fixture) lacks(id string) {
	f.t.Helper()
	if got, err := f.load(f.t.Context(), id); !errors.Is(err, backend.ErrNotFound) {
		f.t.Errorf("key %q: got %s, %v; want not found", id, got, err)
	}
}

func (f fixture) fails(id, cause string) {
	f.t.Helper()
	_, err := f.load(f.t.Context(), id)
	failure(f.t, err, cause)
}

// failure checks what holds for every error, and that this one gives the cause.
func failure(t *testing.T, err error, cause string) {
	t.Helper()
	if err == nil || errors.Is(err, backend.ErrNotFound) {
		t.Fatalf("got %v, want an error about %q", err, cause)
	}
	if text := err.Error(); !strings.HasPrefix(text, "source shop: ") || !strings.Contains(text, cause) || strings.Contains(text, "\n") {
		t.Errorf("got %q, want one line about the source and %q", text, cause)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func editURL(t *testing.T, address string, edit func(*url.URL)) string {
	t.Helper()
	u, err := url.Parse(address)
	must(t, err)
	edit(u)
	return u.String()
}
