package readthrough

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// stagePart is how many fields or members one command adds, which keeps Redis busy for about a millisecond.
	stagePart = 1000
	// scratchTTL removes the scratch keys of a proxy that has died.
	scratchTTL = 30 * time.Second
)

// go-redis may run any of these twice, which changes nothing.
var (
	//go:embed entry.lua
	entryLua string
	//go:embed acquire.lua
	acquireLua string
	//go:embed fill.lua
	fillLua string
	//go:embed renew.lua
	renewLua string
	//go:embed negative.lua
	negativeLua string
	//go:embed stage.lua
	stageLua string

	acquireScript = redis.NewScript(entryLua + acquireLua)
	fillScript    = redis.NewScript(entryLua + fillLua)
	renewScript   = redis.NewScript(renewLua)
	stageScript   = redis.NewScript(stageLua)
)

// RedisStore is the Store of a running proxy. A key's companion holds "L" and a token for a lease, or "N" for a missing row.
type RedisStore struct {
	DB   store.DB
	Type command.Type
}

func each[From, To any](all []From, convert func(From) To) []To {
	converted := make([]To, len(all))
	for i, one := range all {
		converted[i] = convert(one)
	}
	return converted
}

// Node implements Store.
func (s RedisStore) Node(key []byte) string { return s.DB.Redis.PrimaryOf(key) }

// Peek implements Store. After a failure it finds nothing, and the Acquire that follows reports the cause.
func (s RedisStore) Peek(_ context.Context, keys ...[]byte) []Finding {
	raw := make([]byte, 0, 64*len(keys))
	for _, key := range keys {
		raw = resp.AppendCommand(raw, "GET", store.Companion(key))
	}
	found := make([]Finding, 0, len(keys))
	s.DB.Redis.DoEach(s.DB.Redis.OwnIdentity(s.DB.Number, 2), raw, len(keys), func(reply []byte) {
		switch text := resp.Text(reply); {
		case text == nil || resp.IsError(reply):
			found = append(found, Finding{})
		case string(text) == "N":
			found = append(found, Finding{State: Negative})
		default:
			found = append(found, Finding{State: Leased, Text: string(text)})
		}
	})
	return found
}

// Acquire implements Store.
func (s RedisStore) Acquire(ctx context.Context, refreshBelow time.Duration, leases ...Lease) []Finding {
	var life, below, withValue any = resp.Millis(leaseTTL), resp.Millis(refreshBelow), refreshBelow == 0 && s.Type == command.String
	calls := each(leases, func(l Lease) store.Call {
		return store.Call{
			Keys: []string{string(l.Key), store.Companion(l.Key)},
			Args: []any{"L" + l.Token, life, below, withValue},
		}
	})
	return each(s.DB.Run(ctx, acquireScript, calls...), func(result *redis.Cmd) Finding {
		if result.Val() == int64(1) {
			return Finding{State: Granted}
		}
		fields, err := result.StringSlice()
		if errors.Is(err, store.ErrMoving) {
			return Finding{State: Refused, Text: err.Error()}
		} else if err != nil {
			return Finding{Err: err}
		}
		life, _ := resp.ParseInt([]byte(fields[2]))
		deadline, _ := resp.ParseInt([]byte(fields[3]))
		return Finding{State: State(fields[0]), Text: fields[1], Life: time.Duration(life) * time.Millisecond, Deadline: deadline}
	})
}

// Fill implements Store.
func (s RedisStore) Fill(ctx context.Context, fills ...Fill) []Filled {
	calls := each(fills, func(f Fill) store.Call {
		keys, form := []string{string(f.Key), store.Companion(f.Key)}, "string"
		if f.Missing {
			form = "missing"
		} else if f.Scratch != "" {
			keys, form = append(keys, f.Scratch), "staged"
		}
		return store.Call{Keys: keys, Args: []any{"L" + f.Token, f.Fingerprint, form, f.Life.Milliseconds(), f.Value}}
	})
	return each(s.DB.Run(ctx, fillScript, calls...), func(result *redis.Cmd) Filled {
		deadline, err := result.Int64()
		if errors.Is(err, redis.Nil) {
			return Filled{Voided: true}
		}
		return Filled{Err: err, Deadline: deadline}
	})
}

// Renew implements Store. If it fails, the fill finds out whether the lease has survived.
func (s RedisStore) Renew(ctx context.Context, life time.Duration, leases ...Lease) {
	s.DB.Run(ctx, renewScript, each(leases, func(l Lease) store.Call {
		return store.Call{Keys: []string{store.Companion(l.Key)}, Args: []any{"L" + l.Token, life.Milliseconds()}}
	})...)
}

// Drop implements Store.
func (s RedisStore) Drop(_ context.Context, keys ...[]byte) error {
	_, err := s.DB.Do(store.Unlink(keys...)...)
	return err
}

// DropNegatives implements Store.
func (s RedisStore) DropNegatives(_ context.Context, keys ...[]byte) ([]bool, error) {
	replies, err := s.DB.Do(each(keys, func(key []byte) []byte { return resp.Command("EVAL", negativeLua, "1", store.Companion(key)) })...)
	return each(replies, func(reply []byte) bool { return string(resp.Text(reply)) == "1" }), err
}

// Stage implements Store. It writes part by part, so that Redis does not stall on a large value.
func (s RedisStore) Stage(ctx context.Context, key []byte, token string, value backend.Value) (scratch string, err error) {
	scratch = command.Companion("stage:"+token, key)
	verb, words := "SET", []any{value.Bytes}
	switch s.Type {
	case command.Hash:
		verb, words = "HSET", slices.Concat(each(value.Fields, func(f backend.Field) []any { return []any{f.Name, f.Value} })...)
	case command.SortedSet:
		verb, words = "ZADD", slices.Concat(each(value.Members, func(m backend.Member) []any { return []any{m.Score, m.Name} })...)
	default:
	}
	first := true
	for part := range slices.Chunk(words, 2*stagePart) {
		args := append([]any{scratchTTL.Milliseconds(), first, verb}, part...)
		if err := stageScript.Run(ctx, s.DB.Client(), []string{scratch}, args...).Err(); err != nil {
			return scratch, fmt.Errorf("cannot put the loaded value into Redis: %w", err)
		}
		first = false
	}
	return scratch, nil
}

// Discard implements Store. Unlike expiry, UNLINK frees a large value without stalling Redis.
func (s RedisStore) Discard(ctx context.Context, scratch string) { s.DB.Client().Unlink(ctx, scratch) }
