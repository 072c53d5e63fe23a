package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) { os.Exit(testenv.Main(m)) }

// setup is a configuration of one source, "shop", and one rule, for keys under "k:".
type setup struct {
	url     string
	custom  Loader
	limits  string // more settings of the source
	params  string // default <id:int>
	query   string
	as      string // default json
	timeout string // default 30s
}

// fixture is an open setup.
type fixture struct {
	t       *testing.T
	sources *Sources
	rule    *policy.Rule
}

func (s setup) config(t *testing.T) *policy.Config {
	t.Helper()
	source, load := "custom: true", ""
	if s.url != "" {
		source, load = fmt.Sprintf("url: %q", s.url), fmt.Sprintf(", query: %q, as: %s", s.query, cmp.Or(s.as, "json"))
	}
	cfg, err := policy.Parse("test.yaml", fmt.Appendf(nil, `
sources:
  shop: {%s, timeout: %s, %s}
rules:
  - {prefix: "k:", params: %q, ttl: 1m, load: {source: shop%s}}
`, source, cmp.Or(s.timeout, "30s"), cmp.Or(s.limits, "max_concurrent: 16"), cmp.Or(s.params, "<id:int>"), load))
	must(t, err)
	return cfg
}

func (s setup) open(t *testing.T) fixture {
	t.Helper()
	cfg, custom := s.config(t), map[string]Loader{}
	if s.custom != nil {
		custom["shop"] = s.custom
	}
	sources, err := Open(cfg, custom)
	must(t, err)
	t.Cleanup(func() { must(t, sources.Close()) })
	return fixture{t, sources, cfg.Rules[0]}
}

func (f fixture) load(ctx context.Context, id string) (string, error) {
	key := "k:" + id
	value, err := f.sources.Loader(f.rule).Load(ctx, Request{Key: key, Args: f.rule.Args([]byte(key))})
	return string(value.Bytes), err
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
	if got, err := f.load(f.t.Context(), id); !errors.Is(err, ErrNotFound) {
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
	if err == nil || errors.Is(err, ErrNotFound) {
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
