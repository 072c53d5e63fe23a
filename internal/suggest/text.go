package suggest

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/sample"
)

// Shapes are the only text from clients in the file. They are always quoted, in comments too, which a line break would end.

func (p *plan) text() string {
	var b strings.Builder
	fmt.Fprintf(&b, "# Proposed from %s of traffic. ", duration(p.Watched.Round(time.Second)))
	if p.Whole {
		b.WriteString("All of it was counted.\n")
	} else {
		b.WriteString("It was sampled, so the counts are estimates and rare keys may be missing.\n")
	}
	if len(p.config.Rules) > 0 {
		b.WriteString("# Keys that a rule covers already are left out. Put these rules after the ones that you have.\n")
	}
	switch {
	case len(p.Families) == 0:
		b.WriteString("# No key without a rule has been seen. Send the application's traffic through the proxy, and ask again.\n")
	case len(p.rules) > 0:
		b.WriteString("# Keep a rule only if its keys can be computed again.\n")
	}
	b.WriteString(rulesText(p.rules, p.config.Redis.DB, true))

	listed := 0
	for i := range p.Families {
		f := &p.Families[i]
		if p.covered[f] {
			continue
		}
		listed++
		if listed == 1 {
			b.WriteString("\n# No rule of their own:\n")
		}
		if listed <= maxListed {
			comment(&b, "", f, p.whyNot(f), p.config.Redis.DB)
		}
	}
	if listed > maxListed {
		fmt.Fprintf(&b, "# And %d more, which are read less.\n", listed-maxListed)
	}
	return b.String()
}

func (p *plan) whyNot(f *sample.Family) string {
	switch {
	case f.Role != sample.Cache:
		return ""
	case p.refusals[f] != "":
		return p.refusals[f]
	case f.Fills > 0 && !p.needsRule(&f.Tally):
		return "no misses overlapped, and no wave of expiries was seen"
	case f.Fills > 0:
		return "other prefixes have more to gain"
	case f.QueuedReads > 0:
		return "they are read inside MULTI, where only a read-through rule helps"
	case f.Misses > 0:
		return "no miss was followed by a fill"
	}
	return "no miss was seen"
}

func rulesText(rules []rule, defaultDB int, withEvidence bool) string {
	if len(rules) == 0 {
		return "rules: []\n"
	}
	var b strings.Builder
	b.WriteString("rules:")
	for _, r := range rules {
		b.WriteString("\n")
		if withEvidence {
			for _, f := range r.families {
				comment(&b, "  ", f, "", defaultDB)
			}
		}
		fmt.Fprintf(&b, "  - prefix: %q\n", r.prefix)
		if r.params != "" {
			fmt.Fprintf(&b, "    params: %q\n", r.params)
		}
		if r.db != defaultDB {
			fmt.Fprintf(&b, "    db: %d\n", r.db)
		}
		for _, line := range r.settings {
			fmt.Fprintf(&b, "    %s\n", line)
		}
	}
	return b.String()
}

// comment writes the evidence on a family.
func comment(b *strings.Builder, indent string, f *sample.Family, remark string, defaultDB int) {
	fmt.Fprintf(b, "%s# %q", indent, f.Shape)
	if f.DB != defaultDB {
		fmt.Fprintf(b, " in database %d", f.DB)
	}
	if f.Role != sample.Cache {
		fmt.Fprintf(b, ": these look like %v\n", f.Role)
		return
	}
	if remark != "" {
		b.WriteString(": " + remark)
	}
	line := func(format string, args ...any) { fmt.Fprintf(b, "\n"+indent+"#   "+format, args...) }
	line("reads: %s, misses: %s, from %d observations", count(f.Reads+f.QueuedReads), count(f.Misses), f.Observations)
	if f.Fills > 0 {
		line("misses that overlapped another: %s (loads that a rule would have saved)", count(f.Overlapped))
		line("miss to fill: half within %s, 95%% within %s", duration(f.FillTime.Within(.5)), duration(f.FillTime.Within(.95)))
	}
	if shortest, longest := duration(f.ShortestTTL), duration(f.LongestTTL); f.LongestTTL > 0 {
		line("TTL: %s", shortest)
		if longest != shortest {
			b.WriteString(" to " + longest)
		}
		if f.ExpireTogether > 0 {
			fmt.Fprintf(b, ", with %s keys due to expire in the same second", count(f.ExpireTogether))
		}
	}
	b.WriteString("\n")
}

func count(n float64) string { return strconv.FormatFloat(math.Round(n), 'f', 0, 64) }

// duration writes 5m for 5m0s.
func duration(d time.Duration) string {
	if d >= time.Minute {
		d = d.Round(time.Second)
	}
	return strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(d.Round(time.Millisecond).String())
}
