package cache_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const ownError = "-ERR cacheproxy: *"

// shop is a PostgreSQL table behind three rules, whose queries the database counts and can pause.
// Rows 1 to 2000 have the name "old" and the score 10.
type shop struct {
	*testenv.Probe
	t     *testing.T
	db    *testenv.Database
	store *proxytest.Store
	yaml  string
}

// newShop gives each rule the further settings.
func newShop(t *testing.T, store *proxytest.Store, settings ...string) *shop {
	db := testenv.NewPostgres(t)
	db.Exec(t, "CREATE TABLE items AS SELECT id, 'old' AS name, 10 AS score FROM generate_series(1, 2000) id; ALTER TABLE items ADD PRIMARY KEY (id)")
	s := &shop{Probe: db.Probe(t), t: t, db: db, store: store}
	if !strings.Contains(strings.Join(settings, ""), "ttl: ") || strings.Contains(strings.Join(settings, ""), "negative_ttl") {
		settings = append(settings, "ttl: 5m")
	}
	s.yaml = fmt.Sprintf("%ssources: {shop: {url: %q, timeout: 20s, max_concurrent: 32}}\nrules:\n", store.Config, db.URL)
	for _, rule := range [][3]string{
		{"row:", "raw", "name FROM items WHERE id = :id"},
		{"{t}row:", "raw", "name FROM items WHERE id = :id"}, // all in one Cluster slot
		{"count:", "raw", "score FROM items WHERE id = :id"},
		{"hash:", "hash", "name, score FROM items WHERE id = :id"},
		{"{t}board:", "zset", "id, score + id FROM items WHERE id <= :id"},
	} {
		extra := strings.Join(settings, ", ")
		if rule[1] != "raw" {
			extra = strings.ReplaceAll(extra, "negative_value: none, ", "")
		}
		s.yaml += fmt.Sprintf("  - {prefix: %q, params: '<id:int>', load: {source: shop, as: %s, query: %q}, %s}\n",
			rule[0], rule[1], "SELECT "+rule[2]+" AND "+s.SQL, extra)
	}
	return s
}

func (s *shop) proxy() *proxytest.Proxy { return proxytest.Start(s.t, s.yaml) }

// renew gives a row the name "new".
func (s *shop) renew(id int) { s.db.Exec(s.t, "UPDATE items SET name = 'new' WHERE id = $1", id) }

func (s *shop) expectQueries(want int) {
	s.t.Helper()
	if got := s.Count(); got != want {
		s.t.Errorf("the database counted %d queries, want %d", got, want)
	}
}

// pausedRead starts a read whose load has read its row and waits.
func (s *shop) pausedRead(c *proxytest.Conn, command string) (resume func()) {
	resume = s.PauseNext()
	c.Pipeline(command)
	s.AwaitPaused(1)
	return resume
}

// callsOf returns how many of a command Redis has run.
func callsOf(t *testing.T, store *proxytest.Store, command string) (total int) {
	for _, server := range store.Primaries {
		_, rest, _ := strings.Cut(server.Client().Info(t.Context(), "commandstats").Val(), "cmdstat_"+command+":calls=")
		var n int
		_, _ = fmt.Sscanf(rest, "%d", &n)
		total += n
	}
	return total
}

// custom returns a configuration whose rule for row:<id> is loaded by load.
func custom(store *proxytest.Store, settings string, load func(id int64) (string, error)) (string, proxytest.Loaders) {
	loader := backend.LoaderFunc(func(_ context.Context, request backend.Request) (backend.Value, error) {
		value, err := load(request.Arg("id").Int)
		return backend.Value{Bytes: []byte(value)}, err
	})
	yaml := "sources: {code: {custom: true, timeout: 20s}}\nrules: [{prefix: 'row:', params: '<id:int>', load: {source: code}, " + settings + "}]"
	return store.Config + yaml, proxytest.Loaders{"code": loader}
}

func together(n int, do func(i int)) {
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() { do(i) })
	}
	group.Wait()
}
