// Package invalidate deletes cached keys and whole rules, for writes, the change feed
// and embedders alike. It deletes them again if Redis loses the deletes.
package invalidate

import (
	"bytes"
	"context"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Invalidator goes by the rules of one configuration, also after a reload has replaced it. Any goroutine may use it.
type Invalidator struct {
	redis    *upstream.Redis
	journal  *Journal
	config   *policy.Config
	observer Observer
}

// Observer is told what an Invalidator has deleted under cache rules, before its caller is.
type Observer interface {
	// Invalidated reports false if the key may be a lock, or may be given the same deadline again.
	Invalidated(rule *policy.Rule, key []byte) (repeatable bool)
	Cleared(rule *policy.Rule)
}

// Invalidate deletes keys and all that also_invalidate reaches from them, with their negative entries, and voids their loads.
func (v *Invalidator) Invalidate(ctx context.Context, db int, keys [][]byte) error {
	return v.outdate(ctx, db, v.config.Follow(db, keys, nil))
}

// InvalidateGroups does the same for the members of groups. Their rules are of this configuration, and in db.
func (v *Invalidator) InvalidateGroups(ctx context.Context, db int, groups []policy.Group) error {
	return v.outdate(ctx, db, v.config.Follow(db, nil, groups))
}

func (v *Invalidator) outdate(ctx context.Context, db int, all policy.Outdated) error {
	var rules []*policy.Rule
	for _, g := range all.Groups {
		rules = append(rules, g.Rule)
	}
	if err := v.delete(db, all.Keys); err != nil {
		return err
	}
	return v.clear(ctx, rules, false)
}

// delete takes exactly these keys.
func (v *Invalidator) delete(db int, keys [][]byte) error {
	rules, probes := make([]*policy.Rule, len(keys)), make([]int, len(keys))
	var commands [][]byte
	for i, key := range keys {
		r := v.config.Match(db, key)
		if rules[i], probes[i] = r, -1; r == nil || r.Kind != policy.ReadThrough {
			// The application may store a session under this name again, so only this very value may be deleted twice.
			probes[i], commands = len(commands), append(commands, resp.Command("PEXPIRETIME", string(key)))
		}
		if r != nil && r.LateFillTTL > 0 {
			commands = append(commands, aside.LateCommand(r, aside.LateDelete, key))
		}
		commands = append(commands, store.Unlink(key)...)
	}
	replies, err := store.DB{Redis: v.redis, Number: db}.Do(commands...)
	// Some may have been deleted even after an error.
	for i, r := range rules {
		repeatable := r == nil || r.Kind.Caches() && v.observer.Invalidated(r, keys[i])
		if probes[i] < 0 {
			v.journal.Note(db, r, keys[i], 0)
		} else if deadline, _ := resp.Int(replies[probes[i]]); deadline > 0 && repeatable {
			v.journal.Note(db, r, keys[i], deadline)
		}
	}
	return err
}

// Dependents invalidates what also_invalidate reaches from one key of a rule.
func (v *Invalidator) Dependents(ctx context.Context, rule *policy.Rule, key []byte) error {
	all := v.config.Follow(rule.DB, [][]byte{key}, nil)
	all.Keys = all.Keys[1:]
	return v.outdate(ctx, rule.DB, all)
}

// sweep is the keys that a clear deletes in one database.
type sweep struct {
	*Invalidator
	db       int
	rules    map[*policy.Rule]bool
	strays   []*regexp.Regexp // what also_invalidate names, for keys under no rule
	prefixes []string
}

// Clear invalidates every key of the rules, and all that also_invalidate can reach from those.
func (v *Invalidator) Clear(ctx context.Context, rules []*policy.Rule) error {
	all := slices.Clone(rules)
	for _, r := range rules {
		all = append(all, v.config.DependentRules(r)...)
	}
	return v.clear(ctx, all, true)
}

func (v *Invalidator) clear(ctx context.Context, rules []*policy.Rule, withStrays bool) error {
	sweeps := map[int]*sweep{}
	for _, r := range rules {
		if sweeps[r.DB] == nil {
			sweeps[r.DB] = &sweep{Invalidator: v, db: r.DB, rules: map[*policy.Rule]bool{}}
		}
		w := sweeps[r.DB]
		if withStrays && !w.rules[r] {
			for _, template := range r.AlsoInvalidate {
				if template.IsGroup() {
					continue // Only keys under rules are members.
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

// ownerOf returns the key whose lease, negative entry or outstanding misses name holds, or nil.
func ownerOf(name string) []byte {
	if kind, key, _ := command.CompanionOwner(name); kind == "" || kind == aside.LateKind {
		return key
	}
	return nil
}

func (w *sweep) deleteMatching(ctx context.Context, pattern string, keyOf func(name string) []byte) error {
	return w.redis.Scan(ctx, w.db, pattern, func(names []string) error {
		var keys [][]byte
		for _, name := range names {
			if key := keyOf(name); key != nil && w.covers(key) {
				keys = append(keys, key)
			}
		}
		return w.delete(w.db, keys)
	})
}

func (w *sweep) covers(key []byte) bool {
	if r := w.config.Match(w.db, key); r != nil {
		return w.rules[r]
	}
	bypassed := func(c policy.Candidate) bool { return c.Outcome == policy.Bypassed }
	return slices.ContainsFunc(w.strays, func(keys *regexp.Regexp) bool { return keys.Match(key) }) &&
		!bytes.HasPrefix(key, []byte(command.ReservedPrefix)) && !slices.ContainsFunc(w.config.Explain(w.db, key), bypassed)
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
