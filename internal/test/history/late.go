package history

import (
	"cmp"
	"slices"
	"time"
)

// promptFill is the least time for which a cache-aside nil is outstanding. A fill that comes later may be kept though it is stale.
const promptFill = 100 * time.Millisecond

// Value is one version of a key.
type Value struct {
	Key     int
	Version int64
}

// Unguarded returns the values that may be kept though they are stale. Each fill runs from its GET to the reply to its SET.
//
// A late fill's own nil may have expired, and it is then taken for the answer to another's. That leaves the other fill with no nil,
// so the same holds for it in turn, until a moment at which no fill of the key is under way.
func Unguarded(fills []Op) map[Value]bool {
	fills = slices.SortedFunc(slices.Values(fills), func(a, b Op) int { return cmp.Compare(a.Start, b.Start) })
	until := map[int]time.Duration{} // by key, the end of the last fill that may have no nil
	unguarded := map[Value]bool{}
	for _, f := range fills {
		if f.End-f.Start >= promptFill || f.Start < until[f.Key] {
			unguarded[Value{f.Key, f.Version}], until[f.Key] = true, max(until[f.Key], f.End)
		}
	}
	return unguarded
}
