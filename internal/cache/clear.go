package cache

import (
	"bytes"
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/policy"
)

// sweep is the keys that a clear deletes in one database.
type sweep struct {
	set      *ruleset
	db       int
	rules    map[*policy.Rule]bool
	strays   []*regexp.Regexp // what also_invalidate names, for keys under no rule
	prefixes []string
}

// clear invalidates every key of the rules, and all that also_invalidate can reach from those.
func (s *ruleset) clear(ctx context.Context, rules []*policy.Rule) error {
	sweeps := map[int]*sweep{}
	for _, r := range rules {
		if sweeps[r.DB] == nil {
			sweeps[r.DB] = &sweep{set: s, db: r.DB, rules: map[*policy.Rule]bool{}}
		}
		for _, reached := range append(s.config.DependentRules(r), r) {
			sweeps[r.DB].add(reached)
		}
	}
	return s.runSweeps(ctx, sweeps)
}

func (s *ruleset) runSweeps(ctx context.Context, sweeps map[int]*sweep) error {
	for _, w := range sweeps {
		if err := w.run(ctx); err != nil {
			return err
		}
		for r := range w.rules {
			s.metrics.clears.WithLabelValues(r.Name).Inc()
		}
	}
	return nil
}

func (w *sweep) add(r *policy.Rule) {
	if w.rules[r] {
		return
	}
	w.rules[r], w.prefixes = true, append(w.prefixes, r.Prefix)
	for _, template := range r.AlsoInvalidate {
		lead, _, _ := strings.Cut(template.String(), "<")
		w.strays, w.prefixes = append(w.strays, keysOf(template, r.Params)), append(w.prefixes, lead)
	}
}

// run takes the companions first. A load that began before the clear then has either lost its
// lease, or has filled its key before the second scan starts, which therefore finds it.
// One scan for both could pass the key while it is absent, and the lease after it is gone.
func (w *sweep) run(ctx context.Context) error {
	// A SCAN costs Redis the same whatever it matches, so all the rules share one.
	pattern := globSpecials.ReplaceAllString(commonPrefix(w.prefixes), `\$0`) + "*"
	if err := w.deleteMatching(ctx, command.CompanionGlob(pattern), ownerOf); err != nil {
		return err
	}
	return w.deleteMatching(ctx, pattern, func(name string) []byte { return []byte(name) })
}

func (w *sweep) deleteMatching(ctx context.Context, pattern string, keyOf func(name string) []byte) error {
	return w.set.redis.Scan(ctx, w.db, pattern, func(names []string) error {
		var keys [][]byte
		for _, name := range names {
			if key := keyOf(name); key != nil && w.covers(key) {
				keys = append(keys, key)
			}
		}
		return replyError(w.set.invalidate(w.db, keys))
	})
}

func (w *sweep) covers(key []byte) bool {
	if r := w.set.config.Match(w.db, key); r != nil {
		return w.rules[r]
	}
	bypassed := func(c policy.Candidate) bool { return c.Outcome == policy.Bypassed }
	return slices.ContainsFunc(w.strays, func(keys *regexp.Regexp) bool { return keys.Match(key) }) &&
		!bytes.HasPrefix(key, reservedPrefix) && !slices.ContainsFunc(w.set.config.Explain(w.db, key), bypassed)
}

var globSpecials = regexp.MustCompile(`[\\*?\[\]]`)

func commonPrefix(texts []string) string {
	prefix := texts[0]
	for _, text := range texts {
		for !strings.HasPrefix(text, prefix) {
			prefix = prefix[:len(prefix)-1]
		}
	}
	return prefix
}

var (
	paramSyntax       = regexp.MustCompile(`<(\w+):(\w+)>([^<]*)`)
	placeholderSyntax = regexp.MustCompile(`<\w+>`)
)

// keysOf matches the keys that template gives for any values of params.
func keysOf(template policy.KeyTemplate, params policy.Params) *regexp.Regexp {
	spellings := map[string]string{}
	for _, param := range paramSyntax.FindAllStringSubmatch(params.String(), -1) {
		spelling := `.+`
		switch kind, then := param[2], param[3]; {
		case kind == policy.Int.String():
			spelling = `(0|-?[1-9]\d{0,18})`
		case kind == policy.UUID.String():
			spelling = `[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`
		case len(then) == 1:
			spelling = `[^` + regexp.QuoteMeta(then) + `]+`
		}
		spellings["<"+param[1]+">"] = spelling
	}
	pattern := placeholderSyntax.ReplaceAllStringFunc(regexp.QuoteMeta(template.String()), func(name string) string { return spellings[name] })
	return regexp.MustCompile(`(?s)^` + pattern + `$`)
}
