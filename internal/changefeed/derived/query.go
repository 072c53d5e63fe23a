package derived

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

// patience is how long a failure that may be temporary, such as a migration's lock, is not reported as a problem.
const patience = 15 * time.Second

// Query is an entry that has a query, and what is known of it.
type Query struct {
	backend.Trigger
	// Result is the last that was derived, or nil. It is kept after a failure, since most of its entries usually still hold.
	Result *Result

	err          error // of the last try
	failingSince time.Time
	refused      bool // the query has been refused since Result, so a migration has changed what it reads
}

// after returns the query as one more try to derive it leaves it.
func (q Query) after(result *Result, err error) Query {
	if err == nil {
		return Query{Trigger: q.Trigger, Result: result}
	}
	q.err = fmt.Errorf("line %d: nothing can be derived from the query of rule %s: %w", q.Line, q.Rule.Name, err)
	q.failingSince = cmp.Or(q.failingSince, time.Now())
	q.refused = q.refused || errors.Is(err, backend.ErrRejected)
	return q
}

// failed reports whether waiting is unlikely to help.
func (q Query) failed() bool {
	return q.err != nil && (errors.Is(q.err, backend.ErrRejected) || time.Since(q.failingSince) > patience)
}

// digest changes whenever the rule's cached keys may be outdated by a migration, or may have been missed by the entries.
func (q Query) digest() string {
	r := cmp.Or(q.Result, &Result{})
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %q %q %q %q %q %t", q.Rule.DB, q.Rule.Prefix, q.Rule.Params, q.Query.SQL, r.version, r.YAML(), q.refused))
	return fmt.Sprintf("%x", sum[:6])
}
