package cache

import (
	"sync"
	"sync/atomic"
)

// parallelKeys bounds how many keys of one command load at once.
const parallelKeys = 256

// loadSlots bounds the extra goroutines of all commands together. A command that gets no slot loads its keys one after another.
var loadSlots = make(chan struct{}, 4096)

// each calls do for 0 to n-1, side by side. It stops at the first error, and returns it.
func each(n int, do func(i int) error) error {
	var next atomic.Int64
	var failure atomic.Pointer[error]
	work := func() {
		for i := int(next.Add(1)) - 1; i < n && failure.Load() == nil; i = int(next.Add(1)) - 1 {
			if err := do(i); err != nil {
				failure.CompareAndSwap(nil, &err)
			}
		}
	}
	var group sync.WaitGroup
	for range min(n, parallelKeys) - 1 {
		select {
		case loadSlots <- struct{}{}:
			group.Go(func() {
				work()
				<-loadSlots
			})
		default:
		}
	}
	work()
	group.Wait()
	if err := failure.Load(); err != nil {
		return *err
	}
	return nil
}
