package policy_test

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/policy"
)

func TestTheRulesHashFollowsTheRulesAndNothingElse(t *testing.T) {
	const file = `sources: {shop: {url: "postgres://app:secret@db/shop"}}
rules:
  - {prefix: "user:", params: "<id:int>", ttl: 60s, also_invalidate: ["page:<id>"], load: {source: shop, query: "SELECT :id"}}
  - {prefix: "page:", invalidate_on: [{source: shop, table: pages}]}
  - {prefix: "rate:", limit: {rate: 5, per: 1s}}
`
	hash := func(text string) string {
		cfg, err := policy.Parse("test.yaml", []byte(text))
		if err != nil {
			t.Fatal(err)
		}
		return cfg.RulesHash()
	}
	t.Setenv("KEY", "a")
	withSecret := strings.Replace(file, "SELECT :id", "SELECT decrypt(:id, '${KEY}')", 1)
	first := hash(withSecret)
	if t.Setenv("KEY", "b"); hash(withSecret) != first {
		t.Error("the hash depends on a secret in a query")
	}
	for _, edit := range []struct {
		from, to string
		same     bool
	}{
		{"secret", "other", true}, {"rules:", "# moved\nlisten: 127.0.0.1:1\nrules:", true}, {"60s", "1m", true},
		{"60s", "61s", false}, {"SELECT", "SELECT 1,", false}, {"page:<id>", "page:x<id>", false}, {"id:int", "id:text", false},
		{"pages", "posts", false}, {"rate: 5", "rate: 6", false}, {`  - {prefix: "rate:"`, "#", false},
	} {
		if same := hash(file) == hash(strings.Replace(file, edit.from, edit.to, 1)); same != edit.same {
			t.Errorf("with %q for %q, the hash is the same: %v", edit.to, edit.from, same)
		}
	}
}
