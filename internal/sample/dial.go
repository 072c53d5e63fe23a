package sample

import (
	"sync/atomic"
	"time"
)

// dial lets one draw in 2^shift through. It halves that share as soon as a
// second's budget is spent, and widens it again when traffic falls.
type dial struct {
	shift   atomic.Uint32
	spent   atomic.Int32 // in this second, as if shift had always been what it is
	widened atomic.Int64 // when draws that used to fail began to pass, in Unix nanoseconds
}

// maxShift leaves one draw in a billion.
const maxShift = 30

// passes is all that an unsampled command costs: one load of a value that seldom changes.
// A draw that passes stands for scale draws.
func (d *dial) passes(draw uint64) (scale float64, ok bool) {
	shift := d.shift.Load()
	if draw>>(64-shift) != 0 {
		return 0, false
	}
	return float64(uint64(1) << shift), true
}

// spend counts an observation, and reports whether the dial narrowed.
func (d *dial) spend(budget int32) bool {
	if d.spent.Add(1) != budget || d.shift.Load() == maxShift {
		return false
	}
	d.shift.Add(1)
	d.spent.Store(budget / 2)
	return true
}

// relax ends a second. It widens one step at a time, or each burst after a pause would pay for narrowing all the way again.
func (d *dial) relax(budget int32, now time.Time) {
	if spent, shift := d.spent.Swap(0), d.shift.Load(); shift > 0 && spent <= budget/4 {
		d.widened.Store(now.UnixNano())
		d.shift.CompareAndSwap(shift, shift-1)
	}
}

// steady reports whether what passes now has passed for as long as a fill may take.
func (d *dial) steady(now time.Time) bool { return now.UnixNano()-d.widened.Load() > int64(patience) }
