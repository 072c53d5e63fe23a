package cache

import (
	_ "embed"
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// slowestFill is how long after a miss its fill is still expected.
const slowestFill = 30 * time.Second

// The events of late.lua.
const (
	lateMiss   = "miss"
	lateDelete = "delete"
	lateFill   = "fill"
	lateExtend = "extend" // a new TTL for what is stored
)

//go:embed late.lua
var lateLua string

// lateCommand tells late_fill_ttl's record of an event. It counts, so it must not go through go-redis.
func (r *rule) lateCommand(event string, key []byte) []byte {
	declared := string(key)
	if event == lateMiss || event == lateDelete {
		declared = lateRecord(key)
	}
	return resp.Command("EVAL", lateLua, "1", declared, string(key), lateRecord(key),
		event, milliseconds(max(slowestFill, 2*r.Hold)), milliseconds(r.LateFillTTL))
}

// tellLate notes an event on behalf of a read, which must not fail for it.
func (r *rule) tellLate(event string, key []byte) {
	if r.LateFillTTL == 0 {
		return
	}
	if failure := r.set.run(r.DB, [][]byte{r.lateCommand(event, key)}); failure != nil {
		r.warn("cannot keep the record for late_fill_ttl", errors.New(string(resp.Text(failure))))
	}
}
