package maintain

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/policy"
)

// membersPerRead keeps a large sorted set from stalling Redis.
const membersPerRead = 1000

// Entry is what Redis holds for a key.
type Entry struct {
	HasValue, Negative bool
	Loading            bool          // a proxy holds the key's lease, or a cache-aside reader has had a nil that it may still fill
	Content            Content       // of the value or the negative entry
	Life               time.Duration // the remaining TTL of the value or the negative entry; below 0 if it does not expire
	// deadline is the expiry in Unix milliseconds. A change shows that the entry was rewritten, even with the same value.
	deadline int64
}

// Inspect reads a key's entry, and changes nothing.
func (k Keys) Inspect(ctx context.Context, db int, key string) (Entry, error) {
	client, companion := k.redis.Own(db), store.Companion([]byte(key))
	pipe := client.Pipeline()
	kind, marker := pipe.Type(ctx, key), pipe.Get(ctx, companion)
	life, deadline := pipe.PTTL(ctx, key), pipe.Do(ctx, "PEXPIRETIME", key)
	markerLife, markerDeadline := pipe.PTTL(ctx, companion), pipe.Do(ctx, "PEXPIRETIME", companion)
	commands, _ := pipe.Exec(ctx)
	for _, sent := range commands {
		if err := sent.Err(); err != nil && !errors.Is(err, redis.Nil) {
			return Entry{}, err
		}
	}

	loading, err := aside.Loading(store.DB{Redis: k.redis, Number: db}, [][]byte{[]byte(key)})
	if err != nil {
		return Entry{}, err
	}

	rule := k.config.Match(db, []byte(key))
	entry := Entry{Loading: strings.HasPrefix(marker.Val(), "L") || loading != nil}
	switch {
	case kind.Val() != "none":
		content, err := readContent(ctx, client, rule, key, kind.Val())
		if errors.Is(err, redis.Nil) {
			return entry, nil // It has just gone.
		} else if err != nil {
			return Entry{}, err
		}
		entry.HasValue, entry.Content = true, content
	case marker.Val() == "N":
		entry.Negative, entry.Content, life, deadline = true, noRow, markerLife, markerDeadline
	}
	entry.Life = life.Val()
	entry.deadline, _ = deadline.Int64()
	return entry, nil
}

func readContent(ctx context.Context, client redis.UniversalClient, rule *policy.Rule, key, kind string) (_ Content, err error) {
	var value backend.Value
	switch kind {
	case "string":
		shape := policy.Raw
		if rule != nil && rule.Load != nil && (rule.Load.As == policy.JSON || rule.Load.As == policy.Rows) {
			shape = rule.Load.As
		}
		value.Bytes, err = client.Get(ctx, key).Bytes()
		return contentOf(shape, value), err
	case "hash":
		fields, err := client.HGetAll(ctx, key).Result()
		for name, text := range fields {
			value.Fields = append(value.Fields, backend.Field{Name: name, Value: []byte(text)})
		}
		return contentOf(policy.Hash, value), err
	case "zset":
		for from := int64(0); err == nil && from == int64(len(value.Members)); from += membersPerRead {
			var part []redis.Z
			part, err = client.ZRangeWithScores(ctx, key, from, from+membersPerRead-1).Result()
			for _, member := range part {
				value.Members = append(value.Members, backend.Member{Name: member.Member.(string), Score: member.Score})
			}
		}
		return contentOf(policy.ZSet, value), err
	}
	return summarize("a value of type ", []byte(kind), []byte(kind)), nil
}

// Query returns what the source of a read-through rule gives for a key, and stores nothing.
func (k Keys) Query(ctx context.Context, rule *policy.Rule, key string) (Content, error) {
	// The caller's rule may belong to the configuration that proxy.Maintain has copied, and loaders are found by the copy's rules.
	rule = k.config.Rules[rule.Index]
	value, err := k.sources.Loader(rule).Load(ctx, backend.Request{Key: key, Args: rule.Args([]byte(key))})
	if errors.Is(err, backend.ErrNotFound) {
		return noRow, nil
	}
	return contentOf(rule.Load.As, value), err
}
