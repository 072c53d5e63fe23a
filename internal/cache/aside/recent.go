package aside

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// recentKeys is what clients have lately done to some keys, under any rule. One key may take another's place.
type recentKeys [8192]struct {
	mu  sync.Mutex
	key feature.Key
	use keyUse
}

// keyUse is what is remembered of one key.
type keyUse struct {
	nilAt     time.Time
	nilClient int  // 0 once the key has been written
	nilEarly  bool // the key had a value
	loaders   int  // nils that no write has followed yet; one client's in a row count once

	// The latest write, and its client's pipeline.
	writtenAt time.Time
	write     Effect
	life      time.Duration // that it gave, or 0
	writer    int
	pipeline  time.Time

	// The latest of the reads that were sampled.
	readAt   time.Time
	reader   int
	streak   int  // of reads in quick succession
	several  bool // they came on more than one connection
	nextLook time.Time
}

// use returns a key's entry, which is locked until done.
func (t *recentKeys) use(rule feature.Key, key []byte) (_ *keyUse, done *sync.Mutex) {
	id := feature.KeyOf(key) ^ rule
	place := &t[uint64(id)>>1%uint64(len(t))]
	place.mu.Lock()
	if place.key != id {
		place.key, place.use = id, keyUse{}
	}
	return &place.use, &place.mu
}
