package readthrough

import (
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/cache/batch"
)

// negativeMemory bounds negatives.lead, and so how many misses it takes to change what ExpectsNegatives reports.
const negativeMemory = 32

// negatives answers misses with a plain GET of the companion, with no flight and no script.
// It is used while most of a rule's misses meet negative entries, as a crawler's do.
type negatives struct {
	lead   atomic.Int32 // recent misses that met a negative entry, less those that did not
	checks *batch.Queue[negativeCheck]
}

type negativeCheck struct {
	key      []byte
	clientID int
	reader   NegativeReader
}

// NegativeReader is the caller of CheckNegative.
type NegativeReader interface {
	// Checked must not block. After false the row may still be missing, and nothing has been counted.
	Checked(negative bool)
}

func (n *negatives) note(negative bool) {
	if lead := n.lead.Load(); negative && lead < negativeMemory {
		n.lead.Add(1)
	} else if !negative && lead > -negativeMemory {
		n.lead.Add(-1)
	}
}

// ExpectsNegatives reports whether most recent misses met negative entries, so that CheckNegative is worth its round trip.
func (r *Rule) ExpectsNegatives() bool { return r.negatives.lead.Load() > 0 }

// CheckNegative tells a reader that has missed key whether the key has a negative entry. It does not block. key must not change until then.
func (r *Rule) CheckNegative(key []byte, clientID int, reader NegativeReader) {
	r.negatives.checks.Add(r.store.Node(key), negativeCheck{key, clientID, reader})
}

func (r *Rule) checkNegatives(checks []negativeCheck) {
	if len(checks) == 1 {
		checks[0].reader.Checked(false) // A lone miss must not pay for a round trip that may be in vain.
		return
	}
	found := r.store.Negatives(r.Tasks.Context(), each(checks, func(c negativeCheck) []byte { return c.key })...)
	// A client's replies are written as soon as its first is ready, so in this order those of a pipeline go in one write.
	for i, check := range slices.Backward(checks) {
		negative := found[i] && !r.distrusted(nil)
		if negative {
			r.Stats.NegativeHits.Add(check.clientID, 1)
			r.negatives.note(true)
		}
		check.reader.Checked(negative)
	}
}
