package aside

import (
	_ "embed"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// LateEvent is something that matters to late_fill_ttl.
type LateEvent string

// The events.
const (
	LateMiss   LateEvent = "miss"
	LateDelete LateEvent = "delete"
	LateFill   LateEvent = "fill"
	LateExtend LateEvent = "extend" // a new TTL for what is stored
)

const (
	// LateKind is the kind of companion that counts a key's misses for late_fill_ttl.
	LateKind = "late"
	// slowestFill is how long after a miss a late fill is still expected.
	slowestFill = 30 * time.Second
)

//go:embed late.lua
var lateLua string

// LateCommand enters an event in a key's count for late_fill_ttl. It must not be sent twice.
func LateCommand(rule *policy.Rule, event LateEvent, key []byte) []byte {
	record, declared := command.Companion(LateKind, key), string(key)
	if event == LateMiss || event == LateDelete {
		declared = record
	}
	return resp.Command("EVAL", lateLua, "1", declared, string(key), record,
		string(event), resp.Millis(max(slowestFill, 2*rule.Hold)), resp.Millis(rule.LateFillTTL))
}
