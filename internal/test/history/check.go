// Package history runs readers and writers against a cache in front of PostgreSQL, records
// what they saw, and checks that no read was older than a write acknowledged before it began.
package history

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// firstVersion is every row's version before any write.
const firstVersion = 1

// Op is a read that was answered, or a write whose commit and delete were both acknowledged.
type Op struct {
	Write      bool
	Key        int
	Version    int64         // 0 for a read that was told there is no row
	Start, End time.Duration // since the run began
}

// StaleRead is a read, and the newest write that it should have seen.
type StaleRead struct{ Read, Missed Op }

func (s StaleRead) String() string {
	return fmt.Sprintf("key %d: a read that began at %v got version %d, but version %d was acknowledged at %v",
		s.Read.Key, s.Read.Start, s.Read.Version, s.Missed.Version, s.Missed.End)
}

// Check returns the stale reads of a history, which may be in any order.
// A read may miss a write that was acknowledged no more than allowance before it began.
func Check(ops []Op, allowance time.Duration) (stale []StaleRead) {
	// A write counts from its acknowledgement plus the allowance, and a read from its start.
	moment := func(op Op) time.Duration {
		if op.Write {
			return op.End + allowance + 1
		}
		return op.Start
	}
	ordered := slices.Clone(ops)
	slices.SortFunc(ordered, func(a, b Op) int { return cmp.Or(cmp.Compare(moment(a), moment(b)), writesFirst(a)-writesFirst(b)) })

	newest := map[int]Op{}
	for _, op := range ordered {
		bound, written := newest[op.Key]
		if !written {
			bound = Op{Write: true, Key: op.Key, Version: firstVersion}
		}
		switch {
		case op.Write && op.Version > bound.Version:
			newest[op.Key] = op
		case !op.Write && op.Version < bound.Version:
			stale = append(stale, StaleRead{op, bound})
		}
	}
	return stale
}

func writesFirst(op Op) int {
	if op.Write {
		return 0
	}
	return 1
}
