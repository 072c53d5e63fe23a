package cache

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
)

// Warm does for a key what a reader's miss would, and counts no read.
func (c *Cache) Warm(db int, key []byte) *readthrough.Outcome {
	r := c.current.Load().match(db, key)
	if r == nil || r.through == nil {
		return &readthrough.Outcome{Err: errors.New("it falls under no read-through rule")}
	}
	out, _ := r.through.Await(key, time.Now())
	return out
}
