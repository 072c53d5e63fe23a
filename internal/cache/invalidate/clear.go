package invalidate

import (
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/policy"
)

// sweep is the keys that a clear deletes in one database.
type sweep struct {
	*Invalidator
	db       int
	rules    map[*policy.Rule]bool
	strays   []*regexp.Regexp // match the keys under no rule that also_invalidate can name
	prefixes []string
	only     func(key []byte) bool
}

// Clear invalidates every key of the rules, and all that also_invalidate can reach from those.
func (v *Invalidator) Clear(ctx context.Context, rules []*policy.Rule) error {
	all := slices.Clone(rules)
	for _, r := range rules {
		all = append(all, v.config.DependentRules(r)...)
	}
	return v.clear(ctx, all, nil)
}

// clear deletes the rules' keys for which only returns true. If only is nil it deletes all their keys, and also the keys under no rule
// that their also_invalidate can name.
func (v *Invalidator) clear(ctx context.Context, rules []*policy.Rule, only func(key []byte) bool) error {
	sweeps := map[int]*sweep{}
	for _, r := range rules {
		if sweeps[r.DB] == nil {
			sweeps[r.DB] = &sweep{Invalidator: v, db: r.DB, rules: map[*policy.Rule]bool{}, only: only}
		}
		w := sweeps[r.DB]
		if only == nil && !w.rules[r] {
			for _, template := range r.AlsoInvalidate {
				if template.IsGroup() {
					continue // A group's members all fall under a rule, which is cleared too.
				}
				lead, _, _ := strings.Cut(template.String(), "<")
				w.strays, w.prefixes = append(w.strays, keysOf(template, r.Params)), append(w.prefixes, lead)
			}
		}
		w.rules[r], w.prefixes = true, append(w.prefixes, r.Prefix)
	}
	for _, w := range sweeps {
		if err := w.run(ctx); err != nil {
			return err
		}
		for r := range w.rules {
			v.observer.Cleared(r)
		}
	}
	return nil
}

func (w *sweep) run(ctx context.Context) error {
	// A SCAN costs Redis the same whatever it matches, so all the rules share one.
	return store.DB{Redis: w.redis, Number: w.db}.Scan(ctx, store.GlobFor(w.prefixes), func(names []string, companions bool) error {
		var keys [][]byte
		for _, name := range names {
			if key := keyOf(name, companions); key != nil && w.covers(key) {
				keys = append(keys, key)
			}
		}
		return w.delete(w.db, keys)
	})
}

func (w *sweep) covers(key []byte) bool {
	if r := w.config.Match(w.db, key); r != nil {
		return w.rules[r] && (w.only == nil || w.only(key))
	}
	return slices.ContainsFunc(w.strays, func(keys *regexp.Regexp) bool { return keys.Match(key) }) && !w.isNoCache(w.db, key)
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
	return regexp.MustCompile(`(?s)^` + string([]rune(pattern)) + `$`) // A byte that is not UTF-8 matches as U+FFFD.
}
