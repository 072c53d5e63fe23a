package aside

import (
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// followsWithin is how soon a command must come after another to be taken for a part of the same step.
const followsWithin = 2 * time.Second

// Step is a command on a key that decides whether the key's next TTL is jittered.
type Step uint8

// The steps.
const (
	OtherStep Step = iota
	Stored         // a value was stored, so a TTL that follows belongs to that fill
	ReadTTL        // the TTL was read, so one that follows is probably what was left of it
)

// steps remembers the latest Step of recently used keys. One key may take another's place.
type steps struct {
	mu     sync.Mutex
	places [4096]step
}

type step struct {
	key  feature.Key
	step Step
	at   time.Time
	life time.Duration
}

// NoteStep records what is being done to key, with the life that it leaves if that is known. It returns the step just before.
func (r *Rule) NoteStep(key []byte, next Step, life time.Duration) (previous Step, previousLife time.Duration) {
	id, now := feature.KeyOf(key), r.Now()
	r.steps.mu.Lock()
	defer r.steps.mu.Unlock()
	place := &r.steps.places[uint64(id)>>1%uint64(len(r.steps.places))]
	if place.key == id && now.Sub(place.at) < followsWithin {
		previous, previousLife = place.step, place.life
	}
	if place.key == id || next != OtherStep {
		*place = step{id, next, now, life}
	}
	return previous, previousLife
}

// SameDeadline reports whether a TTL only repeats what was left of an earlier one, given rounding and the time between the two.
func SameDeadline(life, earlier time.Duration) bool {
	return earlier > 0 && (life-earlier).Abs() <= followsWithin
}
