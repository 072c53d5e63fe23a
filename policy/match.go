package policy

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/command"
)

// ReservedPrefix starts the keys that the proxy keeps for itself. No rule
// covers them.
const ReservedPrefix = command.ReservedPrefix

// Match returns the rule for key in database db, or nil if the key is to be
// relayed untouched: it fits no rule, or fits a bypass. Longer prefixes are
// tried first, and equal ones in file order. Match neither allocates nor locks.
func (c *Config) Match(db int, key []byte) *Rule {
	for t := c.index.longest(key); t != nil; t = t.parent {
		for _, r := range t.rules {
			switch r.try(db, key) {
			case Won:
				return r
			case Bypassed:
				return nil
			default:
			}
		}
	}
	return nil
}

// Outcome is how a rule fared against a key that has its prefix.
type Outcome int

// The outcomes.
const (
	Won         Outcome = iota + 1 // Match returns this rule
	Bypassed                       // this rule won, and is a bypass
	OtherDB                        // the rule is for another database
	ParamsUnfit                    // the rest of the key does not fit the rule's params
	Outranked                      // the rule fits, but so does one tried earlier
	Reserved                       // the key is under ReservedPrefix
)

// Candidate is a rule whose prefix fits a key.
type Candidate struct {
	Rule    *Rule
	Outcome Outcome
	Reason  string // Outcome as a phrase, for people
}

// Explain returns every rule whose prefix fits key, in the order in which
// Match tries them, each with the reason that it won or lost.
func (c *Config) Explain(db int, key []byte) []Candidate {
	var candidates []Candidate
	var winner *Rule
	for _, r := range c.index.rulesFor(key) {
		outcome := r.try(db, key)
		if outcome == Won || outcome == Bypassed {
			if winner == nil {
				winner = r
			} else {
				outcome = Outranked
			}
		}
		candidates = append(candidates, Candidate{r, outcome, r.reason(outcome, winner, key)})
	}
	return candidates
}

// try judges a key that has the rule's prefix, as if there were no other rule.
func (r *Rule) try(db int, key []byte) Outcome {
	switch {
	case hasPrefix(key, ReservedPrefix):
		return Reserved
	case r.DB != db:
		return OtherDB
	case !r.Params.match(key[len(r.Prefix):], nil):
		return ParamsUnfit
	case r.Kind == Bypass:
		return Bypassed
	}
	return Won
}

func (r *Rule) reason(outcome Outcome, winner *Rule, key []byte) string {
	switch outcome {
	case Won:
		return "it is the first rule that fits"
	case Bypassed:
		return "it is the first rule that fits, and a bypass: the key is relayed untouched"
	case OtherDB:
		return fmt.Sprintf("it is for database %d", r.DB)
	case ParamsUnfit:
		return fmt.Sprintf("%q does not fit params %q", key[len(r.Prefix):], r.Params)
	case Outranked:
		if winner.Prefix == r.Prefix {
			return fmt.Sprintf("the rule on line %d has the same prefix and comes first", winner.Line)
		}
		return fmt.Sprintf("the rule on line %d has a longer prefix", winner.Line)
	default:
		return "keys under " + ReservedPrefix + " are the proxy's own"
	}
}

// trie is a radix tree of prefixes. The zero value is an empty one.
type trie struct {
	prefix   string  // the whole prefix, from the root down to this node
	rules    []*Rule // those with exactly this prefix, in file order
	parent   *trie
	edges    []byte // edges[i] is the byte after prefix that leads to children[i]
	children []*trie
}

// longest returns the deepest node whose prefix starts key.
func (t *trie) longest(key []byte) *trie {
	for at := 0; at < len(key); at = len(t.prefix) {
		i := bytes.IndexByte(t.edges, key[at])
		if i < 0 || !hasPrefix(key[at:], t.children[i].prefix[at:]) {
			break
		}
		t = t.children[i]
	}
	return t
}

// rulesFor returns the rules whose prefix starts key, in the order in which Match tries them.
func (t *trie) rulesFor(key []byte) []*Rule {
	var rules []*Rule
	for t = t.longest(key); t != nil; t = t.parent {
		rules = append(rules, t.rules...)
	}
	return rules
}

// rulesAround returns the rules whose prefix can match some key that starts with head. Rules that can match the same key are in
// the order in which Match tries them.
func (t *trie) rulesAround(head string) []*Rule {
	var rules []*Rule
	for _, child := range t.children {
		if strings.HasPrefix(head, child.prefix) || strings.HasPrefix(child.prefix, head) {
			rules = append(rules, child.rulesAround(head)...)
		}
	}
	return append(rules, t.rules...)
}

func (t *trie) insert(r *Rule) {
	for t = t.longest([]byte(r.Prefix)); t.prefix != r.Prefix; {
		t = t.branch(r.Prefix)
	}
	t.rules = append(t.rules, r)
}

// branch adds and returns a child of t on the way to prefix. That is a new leaf, or a node that splits an existing edge where
// prefix departs from it.
func (t *trie) branch(prefix string) *trie {
	edge := prefix[len(t.prefix)]
	child := &trie{prefix: prefix, parent: t}
	i := bytes.IndexByte(t.edges, edge)
	if i < 0 {
		t.edges, t.children = append(t.edges, edge), append(t.children, child)
		return child
	}
	old := t.children[i]
	for !strings.HasPrefix(old.prefix, child.prefix) {
		child.prefix = child.prefix[:len(child.prefix)-1]
	}
	child.edges, child.children = []byte{old.prefix[len(child.prefix)]}, []*trie{old}
	old.parent, t.children[i] = child, child
	return child
}
