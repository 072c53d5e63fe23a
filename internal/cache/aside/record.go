package aside

import (
	"context"
	_ "embed"
	"regexp"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// RecordKind is the kind of companion that lists a key's outstanding nils.
const RecordKind = "nils"

var (
	//go:embed record.lua
	recordLua string
	//go:embed miss.lua
	missLua string
	//go:embed fill.lua
	fillLua string
	//go:embed delete.lua
	deleteLua string

	// The scripts for writes go with every call, since a NOSCRIPT could not be repaired in the middle of a pipeline.
	padding      = regexp.MustCompile(`(?m)^ *(--.*\n)?`)
	fillSource   = padding.ReplaceAllString(recordLua+fillLua, "")
	deleteSource = padding.ReplaceAllString(recordLua+deleteLua, "")
	missScript   = redis.NewScript(recordLua + missLua)
)

// MissEvent is a step in the life of a miss.
type MissEvent string

// The events.
const (
	Missed   MissEvent = "miss"  // may this reader fill the absent key?
	Look     MissEvent = "look"  // the same question, from a reader that wants no lease
	GivenNil MissEvent = "nil"   // it gets a nil without the lease
	Left     MissEvent = "leave" // its connection has closed
)

// Miss is one reader's miss of a key, with what the proxy knows of the key's shape.
type Miss struct {
	Key        []byte
	Client, ID string // of the connection and of the nil, which is counted once
	Hold       time.Duration
	Window     time.Duration // how long the nil is outstanding
	Overlapped bool
	Drops      bool // fills of this shape can be dropped
}

// Follow implements Store.
func (s RedisStore) Follow(ctx context.Context, event MissEvent, misses ...Miss) []Answer {
	calls := make([]store.Call, len(misses))
	for i, m := range misses {
		calls[i] = store.Call{
			Keys: []string{string(m.Key), store.Companion(m.Key), command.Companion(RecordKind, m.Key)},
			Args: []any{
				string(event), m.Client, m.ID, m.Window.Milliseconds(), flag(m.Overlapped), flag(m.Drops),
				m.Hold.Milliseconds(), (restFactor * s.Rule.Hold).Milliseconds(),
			},
		}
	}
	return answersIn(s.DB.Run(ctx, missScript, calls...))
}

// DeleteCommand taints a key's outstanding nils. It must run before the key is deleted.
func DeleteCommand(key []byte) []byte {
	return resp.Command("EVAL", deleteSource, "1", command.Companion(RecordKind, key))
}

// RecordRights returns commands like those that the scripts for a write of key run.
func RecordRights(key []byte) [][]byte {
	name, record := string(key), command.Companion(RecordKind, key)
	return [][]byte{
		resp.Command("EVAL", "", "2", name, record), resp.Command("TIME"), resp.Command("GET", record), resp.Command("SET", record, ""),
		resp.Command("DEL", name, record, store.Companion(key)), resp.Command("PTTL", name), resp.Command("PEXPIRE", name, "1"),
	}
}

func flag(set bool) string {
	if set {
		return "1"
	}
	return "0"
}
