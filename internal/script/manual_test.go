package script_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

var (
	exampleLine = regexp.MustCompile(`(?m)^(.*?) +→ (\[.*?\]|\S+)`)
	// Tokens and waiting times depend on the clock.
	timeBound = regexp.MustCompile(`\d{7,}`)
)

// playExample runs a page's rule and the commands of its example, and returns their replies.
func playExample(t *testing.T, page string, db *testenv.Database) (replies []string) {
	yaml := proxytest.WithSource(proxytest.Block(t, page, "yaml"), db.URL)
	c := proxytest.Start(t, proxytest.Standalone(t).Config+yaml).Dial()
	for _, line := range exampleLine.FindAllStringSubmatch(proxytest.Block(t, page, "text"), -1) {
		reply := c.Do(line[1])
		if want := strings.ReplaceAll(line[2], ",", ""); timeBound.ReplaceAllString(reply, "N") != timeBound.ReplaceAllString(want, "N") {
			t.Errorf("%s: %s gave %s, want %s", page, line[1], reply, want)
		}
		replies = append(replies, reply)
	}
	if len(replies) < 2 {
		t.Fatalf("%s has no example", page)
	}
	return replies
}

func TestTheManualsExamples(t *testing.T) {
	db := testenv.NewPostgres(t)
	number := func(query string) (n int) {
		if err := db.DB.QueryRow(query).Scan(&n); err != nil {
			t.Fatal(err)
		}
		return n
	}

	playExample(t, "rate-limits.md", db)

	db.Exec(t, proxytest.Block(t, "stock.md", "sql"))
	playExample(t, "stock.md", db)
	testenv.Eventually(t, "the take and its return are rows", func() bool { return number("SELECT count(*) FROM sales WHERE abs(units) = 2") == 2 })

	token := playExample(t, "locks.md", db)[0]
	db.Exec(t, "CREATE TABLE orders AS SELECT 1 AS id, 0::bigint AS fence, 0 AS payouts")
	for _, holder := range []string{token, token + " - 1"} {
		db.Exec(t, strings.ReplaceAll(proxytest.Block(t, "locks.md", "sql"), "$1", holder))
	}
	if payouts := number("SELECT payouts FROM orders"); payouts != 1 {
		t.Errorf("a holder and an earlier one paid out %d times", payouts)
	}
}
