package group_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

const (
	pagesRule = `
  - {prefix: 'cat:', params: '<cat:int>:page:<page:int>', ttl: 1h, negative_ttl: 1h, load: {source: code}}`
	asideRule = `
  - {prefix: 'html:', params: '<cat:int>:<page:int>', hold: 0}`
	slugRule = `
  - {prefix: 'slug:', params: '<slug:text>', ttl: 1h, negative_ttl: 1h, load: {source: code}}`
	productRule = `
  - {prefix: 'product:', params: '<cat:int>', hold: 0, also_invalidate: ['cat:<cat>:page:*', 'html:<cat>:*']}`
	allRules = pagesRule + asideRule + slugRule + productRule
)

// catalogue is a source in memory. Each of its keys holds the one version, and page 0 and the slug "none" have no row until that is 2.
type catalogue struct {
	t       *testing.T
	store   *proxytest.Store
	version atomic.Int64
	loads   atomic.Int64
	gates   sync.Map // key to the channel on which its next load, having read its row, says so and then waits
}

func newCatalogue(t *testing.T, store *proxytest.Store) *catalogue {
	s := &catalogue{t: t, store: store}
	s.version.Store(1)
	return s
}

func (s *catalogue) Load(_ context.Context, request backend.Request) (backend.Value, error) {
	s.loads.Add(1)
	version := s.version.Load()
	if gate, ok := s.gates.LoadAndDelete(request.Key); ok {
		gate.(chan struct{}) <- struct{}{}
		<-gate.(chan struct{})
	}
	if version < 2 && (strings.HasSuffix(request.Key, ":page:0") || strings.EqualFold(request.Key, "slug:none")) {
		return backend.Value{}, backend.ErrNotFound
	}
	return backend.Value{Bytes: fmt.Append(nil, version)}, nil
}

func (s *catalogue) yaml(rules string) string {
	return s.store.Config + "sources: {code: {custom: true, timeout: 20s}}\nrules:" + rules
}

func (s *catalogue) proxy(rules string) *proxytest.Proxy {
	return proxytest.Start(s.t, s.yaml(rules), proxytest.Loaders{"code": s})
}

func (s *catalogue) reload(p *proxytest.Proxy, rules string) {
	if err := p.Reload(func() (*policy.Config, error) { return proxytest.Config(s.t, s.yaml(rules)), nil }); err != nil {
		s.t.Fatal(err)
	}
}

// pausedRead starts a GET whose load has read its row and waits.
func (s *catalogue) pausedRead(c *proxytest.Conn, key string) (resume func()) {
	gate := make(chan struct{})
	s.gates.Store(key, gate)
	c.Pipeline("GET " + key)
	<-gate
	return func() { close(gate) }
}

// shards lists the index's sorted sets.
func shards(t *testing.T, store *proxytest.Store) (names []string) {
	for _, server := range store.Primaries {
		names = append(names, server.Client().Keys(t.Context(), "__cp:index:*:?").Val()...)
	}
	return names
}

func loseIndex(t *testing.T, store *proxytest.Store) {
	for _, name := range shards(t, store) {
		store.Direct.Del(t.Context(), name)
	}
}

// entries counts what the shards hold beside their marks.
func entries(t *testing.T, store *proxytest.Store) (n int64) {
	for _, name := range shards(t, store) {
		n += store.Direct.ZLexCount(t.Context(), name, "[0", "+").Val()
	}
	return n
}

// awaitUpkeep waits until a proxy that has just started has ended its scans.
func awaitUpkeep(t *testing.T, store *proxytest.Store) {
	testenv.Eventually(t, "the index is built and verified", func() bool {
		var names []string
		for _, server := range store.Primaries {
			names = append(names, server.Client().Keys(t.Context(), "__cp:index:*").Val()...)
		}
		all := strings.Join(names, " ") + " "
		for _, name := range shards(t, store) {
			if store.Direct.ZScore(t.Context(), name, "!complete").Err() != nil {
				return false
			}
		}
		return strings.Contains(all, ":0 ") && strings.Contains(all, ":verified ") && !strings.Contains(all, ":verify ") && !strings.Contains(all, ":build ")
	})
}

func scans(t *testing.T, store *proxytest.Store) (total int) {
	for _, server := range store.Primaries {
		_, rest, _ := strings.Cut(server.Client().Info(t.Context(), "commandstats").Val(), "cmdstat_scan:calls=")
		var n int
		_, _ = fmt.Sscanf(rest, "%d", &n)
		total += n
	}
	return total
}
