package sample

import (
	"sync/atomic"
	"time"
)

// samplingRate admits one in 2^shift of the random numbers that it is given. It halves
// as soon as a second's budget of observations is spent, and doubles when traffic falls.
type samplingRate struct {
	shift    atomic.Uint32
	spent    atomic.Int32 // observations in this second, counted as if shift had not changed
	raisedAt atomic.Int64 // when numbers that used to be rejected were first admitted, in Unix nanoseconds
}

// maxShift admits one number in a billion.
const maxShift = 30

// admits reports whether draw is in the sample, where it stands for scale draws. Every command calls it, so it does no more than one
// atomic load of a value that seldom changes.
func (r *samplingRate) admits(draw uint64) (scale float64, ok bool) {
	shift := r.shift.Load()
	if draw>>(64-shift) != 0 {
		return 0, false
	}
	return float64(uint64(1) << shift), true
}

// spend counts an observation, and reports whether that has halved the rate.
func (r *samplingRate) spend(budget int32) bool {
	if r.spent.Add(1) != budget || r.shift.Load() == maxShift {
		return false
	}
	r.shift.Add(1)
	r.spent.Store(budget / 2)
	return true
}

// endSecond doubles the rate after a quiet second. It does not reset the rate outright, since the start of every burst after a pause
// would then be sampled in full.
func (r *samplingRate) endSecond(budget int32, now time.Time) {
	if spent, shift := r.spent.Swap(0), r.shift.Load(); shift > 0 && spent <= budget/4 {
		r.raisedAt.Store(now.UnixNano())
		r.shift.CompareAndSwap(shift, shift-1)
	}
}

// steady reports whether the rate has not risen for a whole fillWindow. If so, the miss behind any fill that is sampled now was
// sampled too.
func (r *samplingRate) steady(now time.Time) bool {
	return now.UnixNano()-r.raisedAt.Load() > int64(fillWindow)
}
