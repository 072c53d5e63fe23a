package status

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/policy"
)

const shownShapes = 6

// Shape is the row of one family of a cache-aside rule's keys.
type Shape struct {
	Name    string   `json:"name"`
	Figures []Figure `json:"figures"`
	Advice  Remark   `json:"advice"`
}

// shapeRows returns a row for each shape: first those that need a change, then those that save the most loads. The shapes beyond
// shownShapes share one last row.
func shapeRows(rule *policy.Rule, tallies map[string]aside.Tally) (rows []Shape) {
	names := slices.SortedFunc(maps.Keys(tallies), func(x, y string) int {
		a, b := tallies[x], tallies[y]
		return cmp.Or(cmp.Compare(waste(b), waste(a)), cmp.Compare(b.Saved, a.Saved), cmp.Compare(b.Nils, a.Nils), cmp.Compare(x, y))
	})
	var rest aside.Tally
	for i, name := range names {
		if i < shownShapes {
			rows = append(rows, Shape{name, shapeFigures(tallies[name]), advise(tallies[name], ownRule(rule, name, names))})
		} else {
			rest.Add(tallies[name])
		}
	}
	if more := len(names) - shownShapes; more > 0 {
		rows = append(rows, Shape{Name: several(float64(more), "other shape(s)"), Figures: shapeFigures(rest), Advice: Remark{Tone: plain}})
	}
	return rows
}

// waste is the time that a change of the rule could save, or 0 if none is called for.
func waste(t aside.Tally) time.Duration {
	if t.SlowestShared > 0 || t.InVain > t.Saved {
		return t.InVainTime + t.SlowestShared
	}
	return 0
}

func shapeFigures(t aside.Tally) []Figure {
	return []Figure{
		{"Misses", "count", number(t.Nils + t.Saved)},
		{"Loads saved", "count", number(t.Saved)},
		{"Waited in vain", "seconds", number(t.InVainTime.Seconds())},
		{"Load time", "seconds", number(t.LoadTime.Seconds() / float64(t.Fills))},
	}
}

// advise says what to change for a shape. own is the rule that would stop its holds, or empty.
func advise(t aside.Tally, own string) Remark {
	unfilled := t.Fills == 0 && t.Saved == 0
	switch {
	case t.SlowestShared > 0:
		return longerHold(t.SlowestShared)
	case t.InVain > t.Saved:
		text := "Most waits end with no fill."
		if unfilled {
			text = "Never filled so far, so readers wait in vain."
		}
		if own == "" {
			return Remark{text + " If that stays so, these keys are better under a rule with", "hold: 0", change}
		}
		return Remark{text + " If that stays so, add the rule", own, change}
	case t.Saved > 0:
		return Remark{Text: "Nothing to change.", Tone: helps}
	case unfilled:
		return Remark{Text: "Never filled so far.", Tone: plain}
	}
	return Remark{Text: "No load was shared.", Tone: plain}
}

func longerHold(load time.Duration) Remark {
	text := fmt.Sprintf("Loads take up to %s. If the clients' read timeout allows, set", spoken(load))
	return Remark{text, fmt.Sprint("hold: ", aside.EnoughHold(load)), change}
}

// ownRule returns the YAML of a rule that turns holds off for one shape. It returns "" if that rule's prefix would also cover another
// of names, or if the shape's keys would lose a setting of their present rule.
func ownRule(rule *policy.Rule, name string, names []string) string {
	prefix, _, _ := strings.Cut(name, "*")
	takesOthers := slices.ContainsFunc(names, func(other string) bool { return other != name && strings.HasPrefix(other, prefix) })
	onlyHolds := rule.Name == rule.Prefix+"*" && rule.DB == 0 && rule.InvalidateOn == nil && rule.AlsoInvalidate == nil && rule.TTL == 0 && rule.MaxLoads == 0
	if len(prefix) <= len(rule.Prefix) || takesOthers || !onlyHolds || strings.ContainsRune(prefix, utf8.RuneError) {
		return ""
	}
	if rule.Recomputable {
		return fmt.Sprintf("{prefix: %q, hold: 0, recomputable: true}", prefix)
	}
	return fmt.Sprintf("{prefix: %q, hold: 0}", prefix)
}
