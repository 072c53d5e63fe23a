package source

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m)) }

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
	timeout string // default 30s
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
		source, cmp.Or(s.timeout, "30s"), cmp.Or(s.limits, "max_concurrent: 16"))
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
	sources, err := registry.Open(cfg)
	must(t, err)
	registry.Activate(sources)
	return fixture{t, registry, sources, cfg.Rules[0], cfg.Rules}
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

// load gives a hash or a sorted set as "name=value name=value ".
func (f fixture) load(ctx context.Context, id string) (string, error) {
	key := f.rule.Prefix + id
	value, err := f.sources.Loader(f.rule).Load(ctx, backend.Request{Key: key, Args: f.rule.Args([]byte(key))})
	text := slices.Clone(value.Bytes)
	for _, field := range value.Fields {
		text = fmt.Appendf(text, "%s=%s ", field.Name, field.Value)
	}
	for _, member := range value.Members {
		text = fmt.Appendf(text, "%s=%v ", member.Name, member.Score)
	}
	return string(text), err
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
