package suggest

import (
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/sample"
	"github.com/cacheproxy/cacheproxy/policy"
)

// signWords describe each sign, and what other than a cache would send it.
var signWords = [...]string{
	sample.UnaskedWrite:  "writes that answer no miss, as of an update, a session or a code",
	sample.Renewal:       "EXPIRE after a hit, as of a session",
	sample.WriteIfAbsent: "SET NX, which may fill a cache or take a lock",
	sample.Increment:     "increments, as of a counter",
	sample.Script:        "scripts",
	sample.OtherWrite:    "writes that no cache needs, as of a queue or a lock",
}

// text returns the proposed YAML. It starts with a line break, so that it can be appended to any file that has no rules. Prefixes and
// shapes are the only parts that come from clients. They are quoted, in comments too, so a key cannot inject YAML.
func text(report sample.Report, all *sample.Tally, rules []*rule, cfg *policy.Config) string {
	var b strings.Builder
	fmt.Fprintf(&b, "\n# In %s, %.0f of %.0f loads repeated another, and took %s.",
		duration(report.Watched.Round(time.Second)), all.Repeats, all.Fills, duration(all.Wasted.Total()))
	if !report.Whole {
		b.WriteString(" These are estimates from a sample.")
	}
	b.WriteString("\n")
	if len(cfg.Rules) > 0 {
		b.WriteString("# Keys that have a rule are left out. Put any new rule at the end of your list.\n")
	}
	switch {
	case len(report.Families) == 0:
		b.WriteString("# No key without a rule has been seen. Send the application's traffic through the proxy, and ask again.\n")
	case len(rules) == 0:
		b.WriteString("# No prefix would gain from a rule so far. Ask again once popular keys have expired under load.\n")
	default:
		b.WriteString("# These rules only delay misses. Uncomment recomputable if no key under the prefix is a session, lock, counter or code.\nrules:")
	}
	for _, r := range rules {
		r.write(&b, cfg.Redis.DB)
	}
	return b.String()
}

func (r *rule) write(b *strings.Builder, defaultDB int) {
	fmt.Fprintf(b, "\n  # Saves %s: %.0f of %.0f loads, which take up to %s.\n", duration(r.Wasted.Total()), r.Repeats, r.Fills, duration(r.loadTime()))
	fmt.Fprintf(b, "  - prefix: %q", r.prefix)
	if r.prefix == "" {
		b.WriteString(" # Too few keys share a prefix to name it. Write it here if you know it.")
	}
	b.WriteString("\n")
	if r.db != defaultDB {
		fmt.Fprintf(b, "    db: %d\n", r.db)
	}
	if hold := aside.EnoughHold(r.loadTime()); hold > usualHold {
		fmt.Fprintf(b, "    hold: %s # Keep it below the client's read timeout.\n", duration(hold))
		r.remark(b, "misses of keys that are never filled, which may wait that long in vain", func(f *sample.Family) float64 { return f.Unfilled })
	}
	b.WriteString("    # recomputable: true\n")
	for sign, words := range signWords {
		r.remark(b, "against it: "+words, func(f *sample.Family) float64 { return f.Signs[sign] })
	}
}

// manyTexts matches a run of parts that say nothing about a key.
var manyTexts = regexp.MustCompile(`<text>(.<text>)+`)

// remark writes a comment on something that was counted, with the shape that had most of it.
func (r *rule) remark(b *strings.Builder, words string, count func(*sample.Family) float64) {
	if top, sum := r.most(count); sum > 0 {
		fmt.Fprintf(b, "    #   %s (%.0f, most on %q)\n", words, sum, manyTexts.ReplaceAllString(string(top.Shape), "<text>"))
	}
}

// duration rounds d for reading, and writes 5m for 5m0s.
func duration(d time.Duration) string {
	switch {
	case d >= time.Minute:
		d = d.Round(time.Second)
	case d >= time.Second:
		d = d.Round(100 * time.Millisecond)
	}
	return strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(d.Round(time.Millisecond).String())
}
