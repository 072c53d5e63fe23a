package policy

import (
	"flag"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

// checkSeeded runs the same cases every time, unless -rapid.seed or
// -rapid.checks asks for others.
func checkSeeded(t *testing.T, property func(*rapid.T)) {
	t.Helper()
	given := map[string]bool{}
	flag.Visit(func(f *flag.Flag) { given[f.Name] = true })
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "500", "rapid.nofailfile": "true"} {
		if !given[name] {
			if err := flag.Set(name, value); err != nil {
				t.Fatal(err)
			}
		}
	}
	rapid.Check(t, property)
}

// naiveRule is a rule as the manual describes it.
type naiveRule struct {
	*Rule
	pieces []string // literals and type names, in turn; nil for no params
}

var uuidSyntax = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// naiveFit tries every way to cut rest into the pieces.
func naiveFit(pieces []string, rest string) (values []string, ok bool) {
	rest, ok = strings.CutPrefix(rest, pieces[0])
	if !ok || len(pieces) == 1 {
		return nil, ok && rest == ""
	}
	for end := 1; end <= len(rest); end++ {
		value := rest[:end]
		switch pieces[1] {
		case "int":
			n, err := strconv.ParseInt(value, 10, 64)
			ok = err == nil && strconv.FormatInt(n, 10) == value
		case "uuid":
			ok = uuidSyntax.MatchString(value)
		default:
			ok = utf8.ValidString(value) && !strings.Contains(value, "\x00") && (pieces[2] == "" || strings.Index(rest, pieces[2]) == end)
		}
		if ok {
			if others, fits := naiveFit(pieces[2:], rest[end:]); fits {
				return append([]string{value}, others...), true
			}
		}
	}
	return nil, false
}

func naiveWinner(rules []naiveRule, db int, key string) (winner *Rule, values []string) {
	for _, r := range rules {
		rest, fits := strings.CutPrefix(key, r.Prefix)
		var found []string
		if fits && r.pieces != nil {
			found, fits = naiveFit(r.pieces, rest)
		}
		if fits && r.DB == db && !strings.HasPrefix(key, "__cp:") && (winner == nil || len(r.Prefix) > len(winner.Prefix)) {
			winner, values = r.Rule, found
		}
	}
	return winner, values
}

var spellings = map[string][]string{
	"int": {
		"0", "7", "-7", "42", "042", "-0", "+1", "-", "9223372036854775807", "9223372036854775808",
		"-9223372036854775808", "-9223372036854775809", "10000000000000000000",
	},
	"uuid": {someUUID, someUUID, strings.ToUpper(someUUID), someUUID[1:], strings.ReplaceAll(someUUID, "-", "0")},
	"text": {"a", "b", "7", "é", "a:b", ":", "", "\xff", "a\x00", "__cp:a"},
}

func drawRule(t *rapid.T, index int) naiveRule {
	r := naiveRule{Rule: &Rule{
		Index:  index,
		Prefix: rapid.StringOfN(rapid.SampledFrom([]rune("ab:")), 0, 4, -1).Draw(t, "prefix"),
		DB:     rapid.IntRange(0, 1).Draw(t, "db"),
		Kind:   rapid.SampledFrom([]Kind{ReadThrough, ReadThrough, Bypass}).Draw(t, "kind"),
	}}
	count := rapid.IntRange(-1, 3).Draw(t, "params")
	if count < 0 {
		return r
	}
	pattern := rapid.SampledFrom([]string{"", "", "a", "7"}).Draw(t, "lead")
	r.pieces = []string{pattern}
	for i := range count {
		literals := []string{"", ":", "-", "::", "a"}
		if i < count-1 {
			literals = literals[1:]
		}
		typ, then := rapid.SampledFrom(paramTypeNames).Draw(t, "type"), rapid.SampledFrom(literals).Draw(t, "then")
		r.pieces = append(r.pieces, typ, then)
		pattern += "<p" + strconv.Itoa(i) + ":" + typ + ">" + then
	}
	var err error
	if r.Params, err = parseParams(pattern); err != nil {
		t.Fatalf("%s: %v", pattern, err)
	}
	return r
}

// drawKey gives a key that fits r, or nearly does.
func drawKey(t *rapid.T, r naiveRule) string {
	key := r.Prefix
	for i, piece := range r.pieces {
		if i%2 == 1 {
			piece = rapid.SampledFrom(spellings[piece]).Draw(t, "value")
		}
		key += piece
	}
	cut := rapid.SampledFrom([]int{0, 0, 0, 1}).Draw(t, "cut")
	return key[:max(0, len(key)-cut)] + rapid.SampledFrom([]string{"", "", "", "a", "__cp:"}).Draw(t, "tail")
}

func TestMatchAgreesWithANaiveMatcher(t *testing.T) {
	checkSeeded(t, func(t *rapid.T) {
		var c Config
		rules := make([]naiveRule, rapid.IntRange(1, 20).Draw(t, "rules"))
		for i := range rules {
			rules[i] = drawRule(t, i)
			c.index.insert(rules[i].Rule)
		}
		for _, r := range rules {
			key := drawKey(t, r)
			want, values := naiveWinner(rules, r.DB, key)
			if want != nil && c.index.shadow(want) != nil {
				t.Fatalf("%q falls under %+v, which is said never to match", key, want)
			}

			var explained *Rule
			for _, candidate := range c.Explain(r.DB, []byte(key)) {
				if candidate.Outcome == Won || candidate.Outcome == Bypassed {
					explained = candidate.Rule
				}
			}
			if explained != want {
				t.Fatalf("Explain(%q) chose %+v, want %+v", key, explained, want)
			}

			if want != nil && want.Kind == Bypass {
				want = nil
			}
			if got := c.Match(r.DB, []byte(key)); got != want {
				t.Fatalf("Match(%q) = %+v, want %+v", key, got, want)
			}
			if want != nil && !slices.EqualFunc(want.Args([]byte(key)), values, func(a Arg, v string) bool { return a.Text == v }) {
				t.Fatalf("Args(%q) = %+v, want %q", key, want.Args([]byte(key)), values)
			}
		}
	})
}
