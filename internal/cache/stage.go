package cache

import (
	"context"
	"crypto/rand"
	_ "embed"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
)

const (
	// stagePart is how many fields or members one command adds, which keeps Redis busy for about a millisecond.
	stagePart = 1000
	// A scratch key that is not renamed is deleted after scratchUse. scratchTTL is for a proxy that dies first.
	scratchUse, scratchTTL = time.Second, 30 * time.Second
)

var (
	//go:embed stage.lua
	stageLua    string
	stageScript = redis.NewScript(stageLua)
)

// isEmpty reports whether value is a hash or sorted set with nothing in it, which Redis cannot hold.
func (r *rule) isEmpty(value backend.Value) bool {
	return r.valueType == command.Hash && len(value.Fields) == 0 || r.valueType == command.SortedSet && len(value.Members) == 0
}

// stage writes value, part by part, under a new key in key's slot.
func (r *rule) stage(key []byte, value backend.Value) (scratch string, err error) {
	scratch = command.Companion("stage:"+rand.Text(), key)
	first := true
	add := func(verb string, part []any) {
		if err == nil {
			args := append([]any{scratchTTL.Milliseconds(), first, verb}, part...)
			err, first = stageScript.Run(r.context(), r.set.redis.Own(r.DB), []string{scratch}, args...).Err(), false
		}
	}
	switch r.valueType {
	case command.Hash:
		addInParts(add, "HSET", value.Fields, func(f backend.Field) []any { return []any{f.Name, f.Value} })
	case command.SortedSet:
		addInParts(add, "ZADD", value.Members, func(m backend.Member) []any { return []any{m.Score, m.Name} })
	default:
		add("SET", []any{value.Bytes})
	}
	if err != nil {
		return scratch, fmt.Errorf("cannot put the loaded value into Redis: %w", err)
	}
	return scratch, nil
}

func addInParts[T any](add func(string, []any), verb string, items []T, pair func(T) []any) {
	for chunk := range slices.Chunk(items, stagePart) {
		part := make([]any, 0, 2*len(chunk))
		for _, item := range chunk {
			part = append(part, pair(item)...)
		}
		add(verb, part)
	}
}

// discardSoon deletes a scratch key once its readers are done. Unlike expiry, UNLINK frees a large one without stalling Redis.
func (r *rule) discardSoon(scratch string) {
	r.set.tasks.Go(func() {
		r.set.tasks.Sleep(scratchUse)
		ctx, cancel := context.WithTimeout(context.Background(), scratchUse)
		defer cancel()
		r.set.redis.Own(r.DB).Unlink(ctx, scratch)
	})
}
