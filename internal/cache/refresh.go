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
	times      *otter.Cache[keyID, time.Duration] // since epoch
	refreshing chan struct{}
}

// keyID stands for a key in the tables of one ruleset.
type keyID struct {
	rule int
	key  feature.Key
}

func (r *rule) keyID(key []byte) keyID { return keyID{r.Index, feature.KeyOf(key)} }

func newDueTimes() *dueTimes {
	return &dueTimes{
		times:      otter.Must(&otter.Options[keyID, time.Duration]{MaximumSize: rememberedKeys}),
		refreshing: make(chan struct{}, parallelRefreshes),
	}
}

// ahead reports whether the next look at a key is known to lie in the future.
func (d *dueTimes) ahead(id keyID) bool {
	due, known := d.times.GetIfPresent(id)
	return known && time.Since(epoch) < due
}

// reached reports whether the caller should look at key now. If so, nobody else is told to for a while.
func (d *dueTimes) reached(r *rule, key []byte) bool {
	id := r.keyID(key)
	if d.ahead(id) {
		return false
	}
	d.times.Set(id, time.Since(epoch)+r.refreshPause())
	return true
}

// refreshPause is how long after one look at a key that is due, as after a refresh that fails, the next may come.
func (r *rule) refreshPause() time.Duration { return min(r.refreshBelow/4, time.Second) }

// learn notes that key has so long to live, as seen by a look that reached asked for.
func (d *dueTimes) learn(r *rule, key []byte, life time.Duration) {
	d.times.ComputeIfPresent(r.keyID(key), func(time.Duration) (time.Duration, otter.ComputeOp) {
		// A key that is no longer here has been written since, and what was seen of it is out of date.
		return r.nextLook(life), otter.WriteOp
	})
}

// filled notes the life of an entry that this proxy has just stored.
func (d *dueTimes) filled(r *rule, key []byte, life time.Duration) {
	d.times.Set(r.keyID(key), r.nextLook(life))
}

func (r *rule) nextLook(life time.Duration) time.Duration {
	wait := life - r.refreshBelow
	// Another proxy may replace the entry with a shorter-lived one, so look again half way.
	if wait > r.refreshBelow/2 {
		wait /= 2
	}
	return time.Since(epoch) + wait
}

func (d *dueTimes) forget(r *rule, key []byte) {
	d.times.Invalidate(r.keyID(key))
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
