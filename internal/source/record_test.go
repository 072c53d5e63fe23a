package source

import (
	"errors"
	"fmt"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestEachDatabaseRecordsASaleOnceAndTellsABadRowFromABadSetup_sqlVersions(t *testing.T) {
	t.Parallel()
	const insert = "INSERT INTO sales VALUES (:event, :key, :shop, :order, :units, :at) "
	for name, engine := range map[string]struct {
		open       func(testing.TB) *testenv.Database
		onConflict string
	}{
		"postgres": {testenv.NewPostgres, "ON CONFLICT DO NOTHING RETURNING event"},
		"mariadb":  {testenv.NewMariaDB, "ON DUPLICATE KEY UPDATE event = event"},
		"sqlite":   {testenv.NewSQLite, "ON CONFLICT DO NOTHING"},
	} {
		t.Run(name, func(t *testing.T) {
			db := engine.open(t)
			cfg, err := policy.Parse("test.yaml", fmt.Appendf(nil, `
sources: {shop: {url: %q, timeout: 30s}}
rules: [{prefix: "s:", params: "<shop:int>", stock: {record: {source: shop, query: %q}}}]`, db.URL, insert+engine.onConflict))
			must(t, err)
			sources := openConfig(t, cfg, nil).sources
			record := func(event, order string, units int64) error {
				return sources.Recorder(cfg.Rules[0]).Record(t.Context(), Sale{event, "s:7", order, units, 1 << 41})
			}

			if err := record("e1", "", 1); err == nil || errors.Is(err, backend.ErrRejected) {
				t.Errorf("with no table: %v", err)
			}
			failure(t, sources.Prepare(t.Context(), cfg.Rules[0]), "sales")
			db.Exec(t, "CREATE TABLE sizes (units int PRIMARY KEY)")
			db.Exec(t, "INSERT INTO sizes VALUES (1), (-3)")
			db.Exec(t, `CREATE TABLE sales (event varchar(36) PRIMARY KEY, sku text, shop int, order_id text,
				units int CHECK (units < 100), at bigint, FOREIGN KEY (units) REFERENCES sizes (units))`)
			if name == "sqlite" { // It enforces no foreign key by default.
				db.Exec(t, "CREATE TRIGGER sized AFTER INSERT ON sales WHEN new.units NOT IN sizes BEGIN SELECT raise(ABORT, 'no size'); END")
			}
			must(t, sources.Prepare(t.Context(), cfg.Rules[0]))
			for _, units := range []int64{100, 1 << 40} {
				if err := record("bad", "", units); !errors.Is(err, backend.ErrRejected) || !IsUnfit(err) {
					t.Errorf("%d units: %v", units, err)
				}
			}
			if err := record("early", "", 2); !errors.Is(err, backend.ErrRejected) || IsUnfit(err) {
				t.Errorf("with no row to refer to: %v", err)
			}
			must(t, errors.Join(record("e1", "", 1), record("e1", "", 1), record("e2", "o'; --", -3)))

			var all, right int
			must(t, db.DB.QueryRow(`SELECT count(*), sum(CASE WHEN sku = 's:7' AND shop = 7 AND at = 2199023255552 AND
				(event = 'e1' AND order_id IS NULL AND units = 1 OR event = 'e2' AND order_id = 'o''; --' AND units = -3)
				THEN 1 ELSE 0 END) FROM sales`).Scan(&all, &right))
			if all != 2 || right != 2 {
				t.Errorf("%d rows, of which %d are right", all, right)
			}
		})
	}
}
