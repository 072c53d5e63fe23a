package aside

import (
	"context"
	_ "embed"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Store keeps one rule's leases and records of outstanding misses. Each method sends its keys together.
type Store interface {
	// Ask puts one question about each key. token marks the leases that it grants.
	Ask(ctx context.Context, question Question, token string, keys ...[]byte) []Answer
	// NoteLate enters an event in the keys' records for late_fill_ttl.
	NoteLate(event LateEvent, keys ...[]byte) error
}

// Question is what a Store can be asked about a key.
type Question string

// The questions.
const (
	Miss    Question = "miss"    // may this reader fill the absent key?
	Present Question = "present" // is the key there?
	Due     Question = "due"     // may this reader have an early nil?
	Claim   Question = "claim"   // does this NX write answer an early nil?
)

// Answer is a Store's. If neither Cached nor Granted is set, another reader has the lease.
type Answer struct {
	Err             error
	Cached, Granted bool
	Left            time.Duration // of the hold after a Miss, and of the entry after Due
}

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
	// LateKind is the kind of companion that holds a key's outstanding misses.
	LateKind = "late"
	// After a lease lapses, its key is not held for so many times the hold.
	restFactor = 10
	// slowestFill is how long after a miss its fill is still expected.
	slowestFill = 30 * time.Second
)

var (
	//go:embed hold.lua
	holdLua string
	//go:embed written.lua
	writtenLua string
	//go:embed late.lua
	lateLua string

	holdScript = redis.NewScript(holdLua)
)

// RedisStore is the Store of a running proxy.
type RedisStore struct {
	DB   store.DB
	Rule *policy.Rule
}

// Ask implements Store.
func (s RedisStore) Ask(ctx context.Context, question Question, token string, keys ...[]byte) []Answer {
	args := []any{string(question), token, s.Rule.Hold.Milliseconds(), (restFactor * s.Rule.Hold).Milliseconds(), s.Rule.RefreshAhead.Milliseconds()}
	calls, answers := make([]store.Call, len(keys)), make([]Answer, len(keys))
	for i, key := range keys {
		calls[i] = store.Call{Keys: []string{string(key), store.Companion(key)}, Args: args}
	}
	for i, result := range s.DB.Run(ctx, holdScript, calls...) {
		if fields, err := result.StringSlice(); err != nil {
			answers[i].Err = err
		} else {
			left, _ := resp.ParseInt([]byte(fields[1]))
			answers[i] = Answer{Cached: fields[0] == "cached", Granted: fields[0] == "granted", Left: time.Duration(left) * time.Millisecond}
		}
	}
	return answers
}

// NoteLate implements Store.
func (s RedisStore) NoteLate(event LateEvent, keys ...[]byte) error {
	commands := make([][]byte, len(keys))
	for i, key := range keys {
		commands[i] = LateCommand(s.Rule, event, key)
	}
	_, err := s.DB.Do(commands...)
	return err
}

// LateCommand enters an event in a key's record for late_fill_ttl. It counts, so it must not be sent twice.
func LateCommand(rule *policy.Rule, event LateEvent, key []byte) []byte {
	record, declared := command.Companion(LateKind, key), string(key)
	if event == LateMiss || event == LateDelete {
		declared = record
	}
	return resp.Command("EVAL", lateLua, "1", declared, string(key), record,
		string(event), store.Millis(max(slowestFill, 2*rule.Hold)), store.Millis(rule.LateFillTTL))
}

// WrittenCommand ends a key's lease after a write that may have left the entry near its end.
func WrittenCommand(rule *policy.Rule, key []byte) []byte {
	return resp.Command("EVAL", writtenLua, "1", string(key), store.Companion(key), store.Millis(rule.RefreshAhead))
}
