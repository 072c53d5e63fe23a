package policy

import (
	"fmt"
	"math"
	"strings"
	"testing"
)

const someUUID = "123e4567-e89b-12d3-a456-426614174000"

// rulesFile has one rule a line, from line 1. Those that are no bypass load
// from a custom source.
func rulesFile(rules ...string) string {
	var b strings.Builder
	b.WriteString("rules: [")
	for _, r := range rules {
		if !strings.Contains(r, "bypass") {
			r += ", ttl: 1m, load: {source: s}"
		}
		b.WriteString("{" + r + "},\n ")
	}
	return b.String() + "]\nsources: {s: {custom: true}}\n"
}

var shopRules = rulesFile(
	`prefix: "user:", params: "<id:int>"`,
	`prefix: "user:", params: "<id:uuid>"`,
	`prefix: "user:", params: "<name:text>"`,
	`prefix: "user:", params: "<id:int>", db: 2`,
	`prefix: "user:1", bypass: true`,
	`prefix: "user:12", params: ""`,
	`prefix: "", params: "<all:text>", db: 3`,
)

func TestMatch(t *testing.T) {
	c := mustParse(t, shopRules)
	for _, tc := range []struct {
		db        int
		key, want string
	}{
		{0, "user:42", "user:<id:int>"},
		{2, "user:42", "user:<id:int>@2"},
		{1, "user:42", ""},
		{0, "user:042", "user:<name:text>"},
		{0, "user:9" + someUUID[1:], "user:<id:uuid>"},
		{0, "user:12", "user:12"},
		{0, "user:123", ""},
		{0, "user:", ""},
		{0, "use", ""},
		{0, "", ""},
		{3, "user:12", "<all:text>"},
		{3, "__cp", "<all:text>"},
		{3, "__cp:user:1", ""},
	} {
		got := ""
		if r := c.Match(tc.db, []byte(tc.key)); r != nil {
			got = r.Name
		}
		if got != tc.want {
			t.Errorf("%q in database %d fell under %q, want %q", tc.key, tc.db, got, tc.want)
		}
	}
}

func TestExplainGivesEachRuleItsReason(t *testing.T) {
	var got []string
	for _, c := range mustParse(t, shopRules).Explain(0, []byte("user:123")) {
		got = append(got, fmt.Sprint(c.Rule.Line, ": ", c.Reason))
	}
	equal(t, got, []string{
		`6: "3" does not fit params ""`,
		"5: it is the first rule that fits, and a bypass: the key is relayed untouched",
		"1: the rule on line 5 has a longer prefix",
		`2: "123" does not fit params "<id:uuid>"`,
		"3: the rule on line 5 has a longer prefix",
		"4: it is for database 2",
		"7: it is for database 3",
	})
}

func TestArgs(t *testing.T) {
	r := mustParse(t, rulesFile(`prefix: k, params: "{<n:int>}<u:uuid>/<a:text>:<b:text>"`)).Rules[0]
	equal(t, r.Args([]byte("k{-9223372036854775808}"+someUUID+"/é:y:z")), []Arg{
		{"n", Int, "-9223372036854775808", math.MinInt64}, {"u", UUID, someUUID, 0}, {"a", Text, "é", 0}, {"b", Text, "y:z", 0},
	})
	equal(t, r.Args([]byte("k{1}")), nil)
	equal(t, r.Args(nil), nil)
}

func TestARuleThatCanNeverMatchIsRefused(t *testing.T) {
	for _, pair := range [][2]string{
		{`prefix: a, params: "<x:int>"`, `prefix: a, params: "<y:int>"`},
		{`prefix: a, bypass: true`, `prefix: a, params: "<y:int>"`},
		{`prefix: a, params: "<x:text>"`, `prefix: a, params: "v<y:uuid>:b"`},
		{`prefix: a, params: "<x:text>:<y:text>"`, `prefix: a, params: "<x:int>:<y:int>/z"`},
		{`prefix: a, params: "<x:int>"`, `prefix: a, params: "7"`},
		{`prefix: ab, params: "<x:int>"`, `prefix: a, params: "b<x:int>"`},
	} {
		got := problemsOf(t, rulesFile(pair[:]...)).Error()
		if !strings.HasPrefix(got, "f.yaml:2: rules[1]: can never match, as the rule on line 1 ") {
			t.Errorf("%s gave %s", pair, got)
		}
	}
}

func TestRuleNamesAreDistinctAndValid(t *testing.T) {
	t.Setenv("BYTES", "\xff")
	var names []string
	for _, r := range mustParse(t, rulesFile(
		`prefix: a, params: "*"`, `prefix: a, bypass: true`, `prefix: "", params: ""`, `prefix: "${BYTES}", params: ""`,
	)).Rules {
		names = append(names, r.Name)
	}
	equal(t, names, []string{"a*", "a*'", "'", "\uFFFD"})
}

func manyRules(tb testing.TB, n int) *Config {
	tb.Helper()
	rules := make([]string, n)
	for i := range rules {
		rules[i] = fmt.Sprintf(`prefix: "table%d:", params: "<a:int>:<b:text>:<c:uuid>"`, i)
	}
	c, err := Parse("many.yaml", []byte(rulesFile(rules...)))
	if err != nil {
		tb.Fatal(err)
	}
	return c
}

func TestMatchDoesNotAllocate(t *testing.T) {
	c := manyRules(t, 1000)
	for key, fits := range map[string]bool{
		"table999:9223372036854775807:" + strings.Repeat("é", 500) + ":" + someUUID: true,
		"table999:9223372036854775808:a:" + someUUID:                                false,
		"table5:" + strings.Repeat("1", 500):                                        false,
		"session:1":                                                                 false,
	} {
		key := []byte(key)
		equal(t, testing.AllocsPerRun(100, func() {
			if (c.Match(0, key) != nil) != fits {
				t.Errorf("%s: want fit %v", key, fits)
			}
		}), 0)
	}
}

func BenchmarkMatch(b *testing.B) {
	for _, n := range []int{1, 1000} {
		c := manyRules(b, n)
		for name, key := range map[string]string{"rule": fmt.Sprintf("table%d:42:mug:%s", n-1, someUUID), "none": "session:42"} {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				key := []byte(key)
				for b.Loop() {
					c.Match(0, key)
				}
			})
		}
	}
}
