package readthrough

import (
	"context"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// scratchUse is how long readers may use a scratch key.
const scratchUse = time.Second

// scratch is a loaded value's copy under a key of its own. It is made once at most.
type scratch struct {
	once sync.Once
	name string
	err  error
}

// Scratch puts a value that was not stored under a key of its own for a moment, and returns that key.
func (r *Rule) Scratch(key []byte, out *Outcome) (string, error) {
	if r.stage(key, out) {
		r.discardSoon(out.scratch.name)
	}
	return out.scratch.name, out.scratch.err
}

// stage makes the scratch copy unless it exists, and reports whether it did. The caller must then rename or discard the copy.
func (r *Rule) stage(key []byte, out *Outcome) (made bool) {
	out.scratch.once.Do(func() {
		made = true
		out.scratch.name, out.scratch.err = r.store.Stage(r.Tasks.Context(), key, r.Random.Token(), out.Value)
	})
	return made
}

// discardSoon deletes a scratch key once its readers are done, during shutdown too.
func (r *Rule) discardSoon(name string) {
	r.Tasks.Go(func() {
		wake.Sleep(r.Tasks.Context(), scratchUse)
		ctx, cancel := context.WithTimeout(context.Background(), scratchUse)
		defer cancel()
		r.store.Discard(ctx, name)
	})
}
