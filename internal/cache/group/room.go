package group

import (
	"context"
	_ "embed"
	"errors"
	"maps"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// This file keeps the index from taking memory that the application needs. The index only saves scans, so a shard that has no room is
// given up: it is emptied and marked !full. Until that mark expires, the shard takes no entries and its invalidations scan.

const (
	fullLife = 10 * time.Minute
	// entryOverhead is about what Redis needs for an entry beyond its key.
	entryOverhead = 140
)

//go:embed full.lua
var fullLua string

var errFull = errors.New("there is no memory for the index")

// memory is the limit and the free bytes of a primary under noeviction.
type memory struct{ limit, free int64 }

// memories returns the memory of each such primary, by address. A primary that refuses INFO is left out, and its limit shows only as errFull.
func (d *database) memories(ctx context.Context) map[string]memory {
	var mu sync.Mutex
	all := map[string]memory{}
	_ = d.Redis.EachPrimary(ctx, d.Number, func(ctx context.Context, node *redis.Client) error {
		info := node.InfoMap(ctx, "memory")
		number := func(field string) int64 {
			n, _ := strconv.ParseInt(info.Item("Memory", field), 10, 64)
			return n
		}
		if limit := number("maxmemory"); limit > 0 && info.Item("Memory", "maxmemory_policy") == "noeviction" {
			mu.Lock()
			defer mu.Unlock()
			all[node.Options().Addr] = memory{limit, limit - number("used_memory") + number("mem_not_counted_for_evict")}
		}
		return nil
	})
	return all
}

// reserves is how many bytes a scan must leave free on each primary.
type reserves map[string]int64

// reserves returns a tenth of each limit or, where Redis is nearly full already, half of what is free.
func (d *database) reserves(ctx context.Context) reserves {
	all := reserves{}
	for address, m := range d.memories(ctx) {
		all[address] = max(min(m.limit/10, m.free/2), 0)
	}
	return all
}

// addWithin enters keys that a scan has found. It returns errFull if they would take a primary's reserve.
func (d *database) addWithin(ctx context.Context, reserved reserves, all stems) error {
	if len(all) > 0 && len(reserved) > 0 {
		var cost int64
		for _, key := range all.keys() {
			cost += int64(len(key) + entryOverhead)
		}
		for address, m := range d.memories(ctx) {
			if m.free-cost < reserved[address] {
				return errFull
			}
		}
	}
	return d.add(addLua, all)
}

// giveUp empties shards and marks them !full. It is not for a vetted table, whose keys are not served while they have no entries.
func (d *database) giveUp(shards []string) error {
	var commands [][]byte
	for _, shard := range shards {
		commands = append(commands, resp.Command("EVAL", fullLua, "1", shard, resp.Millis(fullLife)))
	}
	d.fullWarnings.Warn(d.log, "Redis has no room for the index of groups and spellings, so their invalidations scan the database; raise maxmemory",
		"db", d.Number, "shards", len(shards), "next_try_in", fullLife)
	_, err := d.Do(commands...)
	return err
}

// addToFull is Add for keys that have been written although Redis is now out of memory.
func (x *Index) addToFull(keys [][]byte) error {
	d, listed, lacking := x.db, x.stems(keys), [][]byte{}
	err := d.lookUp(maps.Clone(listed), func(shard, mark string, missing []string) {
		listed[shard] = slices.DeleteFunc(slices.Clone(listed[shard]), func(stem string) bool { return slices.Contains(missing, stem) })
		for _, stem := range missing {
			if mark != fullMark {
				lacking = append(lacking, keyOf(stem))
			}
		}
	})
	if err == nil {
		err = d.add(restampLua, listed)
	}
	if err != nil {
		return err
	}
	if x.tables[0].rule.Kind == policy.ReadThrough {
		_, err = d.Do(store.Unlink(lacking...)...)
		return err
	}
	// A full Redis allows such writes as HDEL, which mostly leave an absent key absent.
	var commands, present [][]byte
	for _, key := range lacking {
		commands = append(commands, resp.Command("EXISTS", string(key)))
	}
	replies, err := d.Do(commands...)
	for i, reply := range replies {
		if n, _ := resp.Int(reply); n > 0 {
			present = append(present, lacking[i])
		}
	}
	if err != nil || present == nil {
		return err
	}
	return d.giveUp(x.stems(present).shards())
}
