package cache

import (
	"bytes"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// rememberedKeys bounds dueTimes. A key that drops out costs one more question to Redis.
	rememberedKeys = 250_000
	// parallelRefreshes bounds the refreshes under way. One that finds no room waits for the key's next read.
	parallelRefreshes = 512
)

var epoch = time.Now()

// dueTimes remembers when each key's remaining life is next worth asking
// about, so that an ordinary hit sends Redis nothing but the read.
type dueTimes struct {
	times      *otter.Cache[dueKey, time.Duration] // since epoch
	refreshing chan struct{}
}

type dueKey struct {
	rule int
	key  feature.Key
}

func newDueTimes() *dueTimes {
	return &dueTimes{
		times:      otter.Must(&otter.Options[dueKey, time.Duration]{MaximumSize: rememberedKeys}),
		refreshing: make(chan struct{}, parallelRefreshes),
	}
}

// reached reports whether the caller should look at key now. If so, nobody else is told to for a while.
func (d *dueTimes) reached(r *rule, key []byte) bool {
	id, now := dueKey{r.Index, feature.KeyOf(key)}, time.Since(epoch)
	if due, known := d.times.GetIfPresent(id); known && now < due {
		return false
	}
	// This is also the pause after a refresh that fails.
	d.times.Set(id, now+min(r.refreshBelow/4, time.Second))
	return true
}

// learn notes that key has so long to live.
func (d *dueTimes) learn(r *rule, key []byte, life time.Duration) {
	wait := life - r.refreshBelow
	// Another proxy may replace the entry with a shorter-lived one, so look again half way.
	if wait > r.refreshBelow/2 {
		wait /= 2
	}
	d.times.Set(dueKey{r.Index, feature.KeyOf(key)}, time.Since(epoch)+wait)
}

func (d *dueTimes) forget(r *rule, key []byte) {
	d.times.Invalidate(dueKey{r.Index, feature.KeyOf(key)})
}

// refreshInBackground reloads a read-through entry if it is near or past the end of its ttl.
func (r *rule) refreshInBackground(key []byte) {
	due := r.set.due
	select {
	case due.refreshing <- struct{}{}:
	default:
		due.forget(r, key)
		return
	}
	key = bytes.Clone(key)
	r.set.tasks.Go(func() {
		defer func() { <-due.refreshing }()
		l := r.newLease(key)
		switch found, err := l.acquire(r.refreshBelow); {
		case err != nil:
			r.warn("cannot ask Redis for a lease", err)
		case found.state == granted:
			r.stats.refreshes.Inc()
			l.load(found.text)
		case found.state == cached && found.life > 0:
			due.learn(r, key, found.life)
		}
	})
}
