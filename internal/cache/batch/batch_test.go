package batch

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestItemsWaitOnlyForTheirOwnNodeAndThenGoTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		var sizes []int
		stalled := make(chan struct{})
		calls := NewCalls(func(items []int) (doubled []int) {
			if items[0] >= 0 {
				<-stalled
				mu.Lock()
				defer mu.Unlock()
				sizes = append(sizes, len(items))
			}
			for _, n := range items {
				doubled = append(doubled, 2*n)
			}
			return doubled
		})
		var callers sync.WaitGroup
		for n := range maxSenders + maxItems + 10 {
			callers.Go(func() {
				if got := calls.Do("stalled", n); got != 2*n {
					t.Errorf("item %d got the result %d", n, got)
				}
			})
			synctest.Wait()
		}
		began := time.Now()
		if got := calls.Do("healthy", -1); got != -2 || time.Since(began) > 0 {
			t.Errorf("a lone item for another node got %d after %v", got, time.Since(began))
		}
		close(stalled)
		callers.Wait()
		synctest.Wait()
		slices.Sort(sizes)
		if want := append(slices.Repeat([]int{1}, maxSenders), 10, maxItems); !slices.Equal(sizes, want) {
			t.Errorf("the batches had %v items, want %v", sizes, want)
		}
		if len(calls.queue.lanes) > 0 {
			t.Errorf("%d lanes are left", len(calls.queue.lanes))
		}
	})
}

func TestALongQueueBehindASilentNodeDoesNotTimeOutBatchByBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const timeout = 4 * time.Second
		var items sync.WaitGroup
		queue := NewQueue(func(batch []int) {
			time.Sleep(timeout)
			items.Add(-len(batch))
		})
		began := time.Now()
		for n := range 50 * maxItems {
			items.Add(1)
			queue.Add("silent", n)
		}
		items.Wait()
		if took := time.Since(began); took != 2*timeout {
			t.Errorf("the last item was done after %v", took)
		}
	})
}
