// These tests hold invalidate_on: auto to its promise on real servers: once the feed has caught up, every cached key
// equals its query. They count the keys that stay cached too, since an empty cache would be as fresh.
package derived_test

import (
	"flag"
	"os"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the generated schemas, queries and transactions")
	seeds     = flag.Uint64("seeds", 1, "how many seeds to try")
	rounds    = flag.Int("rounds", 30, "how many transactions to commit for each seed")
)

func TestMain(m *testing.M) { os.Exit(proxytest.Main(m)) }

// dialect is a kind of database.
type dialect string

const (
	postgres dialect = "postgres"
	mariaDB  dialect = "mariadb"
	mySQL    dialect = "mysql"
)

// eachDatabase runs a test on PostgreSQL, and on MariaDB or MySQL. open returns an empty database.
func eachDatabase(t *testing.T, test func(t *testing.T, d dialect, open func(testing.TB) *testenv.Database)) {
	t.Parallel()
	t.Run(string(postgres), func(t *testing.T) {
		t.Parallel()
		test(t, postgres, testenv.NewPostgres)
	})
	other := mariaDB
	if testenv.IsMySQL() {
		other = mySQL
	}
	t.Run(string(other), func(t *testing.T) {
		t.Parallel()
		test(t, other, testenv.NewMariaDBServer(t, testenv.BinlogArgs...).NewDatabase)
	})
}
