package cache_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestAReloadBetweenMULTIAndEXEC(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		change func(yaml string) string
		want   string
	}{
		"of the same file": {func(yaml string) string { return yaml }, "[old old [3 1 2] 3 10 0 2 old]"},
		"with a new query": {func(yaml string) string { return strings.ReplaceAll(yaml, "id <= :id", "id < :id") }, "[old old [2 1] 2 10 0 2 old]"},
		"with no rules":    {func(yaml string) string { return strings.Split(yaml, "sources:")[0] }, "[old old [] 0 10 0 2 old]"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, proxytest.Standalone(t), "on_write: apply")
			p := s.proxy()
			conn := p.Dial()
			conn.Must("HLEN hash:2", "2")
			commands := []string{
				"MULTI", "GET row:1", "HGET hash:1 name", "ZUNION 2 {t}board:2 {t}board:3", "ZRANGESTORE {t}to {t}board:3 0 -1",
				"INCR count:1", "HSET hash:2 name mine", "HLEN hash:2", "GETEX row:2 EX 100",
			}
			conn.Pipeline(commands...)
			conn.Expect(strings.Fields("OK" + strings.Repeat(" QUEUED", len(commands)-1))...)
			if err := p.Reload(func() (*policy.Config, error) { return policy.Parse("test.yaml", []byte(c.change(s.yaml))) }); err != nil {
				t.Fatal(err)
			}
			conn.Must("EXEC", c.want)
		})
	}
}

func TestAMissOutwaitsAPauseOfRedis(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	yaml, loaders := custom(store, "ttl: 1m", func(int64) (string, error) { return "row", nil })
	c := proxytest.Start(t, strings.Replace(yaml, "20s", "1s", 1), loaders).Dial()
	c.Must("GET row:1", "row")
	store.OnPrimaries(t, "CLIENT PAUSE 2500 WRITE")
	c.Must("GET row:2", "row")
}

func TestASlotThatIsLeftMigrating_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Cluster(t)
	s := newShop(t, store, "on_write: apply")
	// No command may wait for the move to end.
	s.yaml = strings.Replace(s.yaml, "redis: {", "redis: {timeout: 10m, ", 1) +
		"  - {prefix: '{t}page:', params: '<id:int>', hold: 10m, refresh_ahead: 1m, late_fill_ttl: 5s, also_invalidate: ['{t}row:<id>']}\n" +
		"  - {prefix: '{t}hash:', params: '<id:int>', ttl: 5m, load: {source: shop, as: hash, query: 'SELECT name FROM items WHERE id = :id'}}\n"
	p := s.proxy()
	c, waiting := p.Dial(), p.Dial()
	c.Must("MGET {t}row:1 {t}row:2 {t}row:0", "[old old nil]")
	resume := s.pausedRead(waiting, "GET {t}row:3")

	slot := command.Slot([]byte("{t}"))
	from, to := store.Primaries[slot*3/command.Slots], store.Primaries[0]
	move := store.BeginMove(t, slot, from, to)
	move.Keys("{t}row:2")
	defer func() {
		move.Finish()
		if err := store.MoveSlot(slot, to, from); err != nil {
			t.Error(err)
		}
	}()
	resume()
	waiting.Expect("old")
	s.db.Exec(t, "UPDATE items SET name = 'new'")
	play(t, c, `
		GET {t}row:1 => old
		GET {t}row:2 => old
		GET {t}row:4 => new
		GET {t}row:0 => nil
		STRLEN {t}row:5 => 3
		EXISTS {t}row:5 => 1
		HGETALL {t}hash:1 => [name new]
		ZRANGE {t}board:3 0 -1 => [1 2 3]
		ZINCRBY {t}board:3 1 2 => 12
		DEL {t}row:1 => 1
		GET {t}row:1 => new
		GET {t}page:2 => nil
		GET {t}page:2 => nil
		SET {t}page:2 filled EX 10 => OK
		GET {t}page:2 => filled
		GET {t}row:2 => new
		DEL {t}page:2 => 1`)
	together(20, func(i int) { p.Dial().Must(fmt.Sprint("GET {t}row:", 6+i%2), "new") })
}
