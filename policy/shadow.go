package policy

import (
	"bytes"
	"strings"
)

// shadow returns a rule that is tried before r and takes all its keys, or nil.
func (t *trie) shadow(r *Rule) *Rule {
	for _, earlier := range t.rulesFor([]byte(r.head())) {
		if earlier == r {
			break
		}
		if earlier.DB == r.DB && earlier.covers(r) {
			return earlier
		}
	}
	return nil
}

// head is the text that starts every key of the rule.
func (r *Rule) head() string { return r.Prefix + r.Params.lead }

// covers reports whether r fits every key that other fits. other's head must start with r's prefix. When in doubt, it reports
// false.
func (r *Rule) covers(other *Rule) bool {
	switch {
	case !r.Params.written:
		return true
	case !other.Params.written:
		return false
	case len(other.Params.params) == 0:
		return r.Params.match([]byte(other.head()[len(r.Prefix):]), nil)
	case len(r.Params.params) == 0:
		return false
	case r.Params.params[0].takesTheRest():
		return strings.HasPrefix(other.head(), r.head())
	case r.head() != other.head():
		return false
	}
	theirs := other.Params.params
	for i, ours := range r.Params.params {
		if i == len(theirs) {
			return false
		}
		if ours.takesTheRest() {
			return true
		}
		if !ours.covers(theirs[i]) {
			return false
		}
	}
	return len(theirs) == len(r.Params.params)
}

func (q *param) takesTheRest() bool { return q.typ == Text && len(q.then) == 0 }

func (q *param) covers(other param) bool {
	if !bytes.Equal(q.then, other.then) {
		return false
	}
	// Text fits any int or uuid, unless the literal that ends it may occur inside one.
	return q.typ == other.typ || q.typ == Text && !isHex(q.then[0]) && q.then[0] != '-'
}
