package policy

import (
	"fmt"
	"strconv"
	"strings"
)

// Each link of a chain of also_invalidate can multiply both the keys and their length, so these bound what one write can cost.
const (
	maxDependents = 10_000
	maxTextCopies = 16
)

// sampleText is put into made-up text values, so that their copies in a dependent key can be counted.
const sampleText = "\x01"

// limitFanOut refuses the entry at which a chain passes a limit. The rules must be linked, and have no cycle.
func (c *Config) limitFanOut(rules []*Rule, refuse func(entry, error)) {
	targets := map[entry][]*Rule{}
	for _, r := range rules {
		for i, t := range r.AlsoInvalidate {
			targets[entry{r, i}], _ = c.reach(r, t)
		}
	}
	for _, r := range rules {
		w := sampleWalk{start: r, targets: targets, seen: map[string]bool{}}
		if at, err := w.follow(r, w.invent(r, 1)); err != nil {
			refuse(at, err)
			return
		}
	}
}

// sampleWalk follows also_invalidate from a made-up key, into every rule that a real one might lead to.
type sampleWalk struct {
	start    *Rule
	targets  map[entry][]*Rule
	seen     map[string]bool
	invented int
}

func (w *sampleWalk) follow(r *Rule, args []Arg) (entry, error) {
	for i, t := range r.AlsoInvalidate {
		at, key := entry{r, i}, t.Expand(func(name string) string { return args[r.Params.index(name)].Text })
		if w.seen[string(key)] {
			continue
		}
		w.seen[string(key)] = true
		copies := strings.Count(string(key), sampleText)
		if len(w.seen) > maxDependents {
			return at, fmt.Errorf("makes one key of %q (line %d) invalidate more than %d others: shorten the chain, or name a group", w.start.Name, w.start.Line, maxDependents)
		}
		if copies > max(maxTextCopies, len(w.start.Params.params)) {
			return at, fmt.Errorf("makes a key that holds the text of one of %q (line %d) more than %d times: use each parameter once", w.start.Name, w.start.Line, maxTextCopies)
		}
		for _, to := range w.targets[at] {
			next := to.Args(key)
			if next == nil {
				next = w.invent(to, copies)
			}
			if at, err := w.follow(to, next); err != nil {
				return at, err
			}
		}
	}
	return entry{}, nil
}

// invent returns distinct made-up values for a rule's parameters. The first text value holds copies of sampleText, so that the
// count carries on along the chain.
func (w *sampleWalk) invent(r *Rule, copies int) (args []Arg) {
	for _, q := range r.Params.params {
		w.invented++
		text := strconv.Itoa(w.invented)
		switch q.typ {
		case UUID:
			text = fmt.Sprintf("00000000-0000-0000-0000-%012d", w.invented)
		case Text:
			text, copies = text+strings.Repeat(sampleText, max(copies, 1)), 1
		default:
		}
		args = append(args, q.arg(text))
	}
	return args
}
