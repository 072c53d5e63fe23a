// Package group finds the cached keys of a group, and the other spellings of a key, without scanning the database.
//
// It keeps an index in Redis, with these terms:
//
//   - A table divides one rule's keys into sets: by one kind of group, or by spelling.
//   - A shard is one of the 16 sorted sets that store a table. docs/formats.md calls it a part. Each set lies in one shard.
//   - An entry lists a key in its set. It is a stem, which names the set and the key, and then a stamp, which is new at each write.
//   - A shard's mark says whether it is complete, being built, or given up for lack of memory.
//
// On a Cluster no step can change both a key and its entry. Three rules make the index safe all the same:
//
//   - A key gets a new entry after it is leased or written, and before its query starts or its write is acknowledged.
//   - An entry is removed only if it is unchanged since before its key was deleted, or seen to be absent.
//   - A shard is trusted only while it is marked complete. The mark is a member of the shard, so an eviction takes both.
package group

import (
	"context"
	_ "embed"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// shardLife is how long the index outlasts the last proxy. It is long so that volatile-ttl evicts other keys first.
const shardLife = 7 * 24 * time.Hour

var (
	//go:embed add.lua
	addLua string
	//go:embed find.lua
	findLua string
	//go:embed mark.lua
	markLua string
	//go:embed missing.lua
	missingLua string

	// Replacing an entry takes no memory, and so may be done while Redis has none.
	restampLua = "#!lua flags=allow-oom\n" + addLua
)

// Needs lists the commands, beside those of any cache rule, that a rule with an Index needs.
const Needs = "SCAN EXISTS UNLINK ZADD ZREM ZRANGEBYLEX ZREMRANGEBYLEX ZRANDMEMBER"

// Indexed reports whether a rule has an Index.
func Indexed(cfg *policy.Config, rule *policy.Rule) bool {
	return rule.HasSpellings() || len(cfg.GroupsOf(rule)) > 0
}

// Indexes is the indexes of one configuration. Any goroutine may use it.
type Indexes struct {
	redis        *upstream.Redis
	config       *policy.Config
	byRule       map[*policy.Rule]*Index
	databases    map[int]*database
	hasSpellings bool
	scanning     chan struct{} // is full while an invalidation scans for itself
}

// Index is the index of one rule. A rule that needs none has nil, whose Add does nothing.
type Index struct {
	db        *database
	tables    []*table
	spellings *table // one of tables, or nil
}

// New returns the indexes of cfg. The scans that it starts end with tasks.
func New(redis *upstream.Redis, log *slog.Logger, tasks *feature.Tasks, cfg *policy.Config) *Indexes {
	s := &Indexes{redis: redis, config: cfg, byRule: map[*policy.Rule]*Index{}, databases: map[int]*database{}, scanning: make(chan struct{}, 1)}
	for _, rule := range cfg.Rules {
		if !Indexed(cfg, rule) {
			continue
		}
		if s.databases[rule.DB] == nil {
			s.databases[rule.DB] = &database{
				DB: store.DB{Redis: redis, Number: rule.DB}, indexes: s, log: log, tasks: tasks,
				sightings: map[string]*sighting{}, verifySoon: make(chan struct{}, 1),
			}
		}
		x := &Index{db: s.databases[rule.DB]}
		for _, literals := range cfg.GroupsOf(rule) {
			if c := cutOf(literals); !slices.ContainsFunc(x.tables, func(t *table) bool { return t.cut == c }) {
				x.tables = append(x.tables, newTable(rule, c))
			}
		}
		if rule.HasSpellings() {
			x.spellings, s.hasSpellings = newTable(rule, bySpelling), true
			x.tables = append(x.tables, x.spellings)
		}
		s.byRule[rule], x.db.tables = x, append(x.db.tables, x.tables...)
		for _, t := range x.tables {
			for _, shard := range t.shards {
				x.db.sightings[shard] = &sighting{}
			}
		}
	}
	return s
}

// HasSpellings reports whether any rule may have spellings.
func (s *Indexes) HasSpellings() bool { return s.hasSpellings }

// Of returns a rule's Index, or nil.
func (s *Indexes) Of(rule *policy.Rule) *Index { return s.byRule[rule] }

// HasSpellings reports whether the rule has spellings now. It has none while its database says that the queries compare bytes.
func (x *Index) HasSpellings() bool {
	return x != nil && x.spellings != nil && !x.spellings.byBytes.Load()
}

// Add enters keys that have just been written.
func (x *Index) Add(keys ...[]byte) error {
	err := x.add(keys)
	if errors.Is(err, errFull) {
		return x.addToFull(keys)
	}
	return err
}

// Expect enters keys that may be written soon. If Redis is out of memory it does nothing, since Redis would refuse those writes too.
func (x *Index) Expect(keys ...[]byte) error {
	if err := x.add(keys); !errors.Is(err, errFull) {
		return err
	}
	return nil
}

// AddOrMend is Add for a write that must succeed even if its keys get no entries. Under a read-through rule such keys are deleted. Under a
// cache-aside rule they may be locks, so they are left to a scan, which it requests.
func (x *Index) AddOrMend(keys ...[]byte) error {
	err := x.Add(keys...)
	if err == nil {
		return nil
	}
	x.db.warn(x.db.tasks.Context(), err)
	if x.tables[0].rule.Kind != policy.ReadThrough {
		wake.Signal(x.db.verifySoon)
		return nil
	}
	_, err = x.db.Do(store.Unlink(keys...)...)
	return err
}

// ExpectCommands returns the commands that Expect sends.
func (x *Index) ExpectCommands(keys ...[]byte) [][]byte { return x.stems(keys).add(addLua) }

// Rights returns examples of what the commands of ExpectCommands do, for asking Redis whether a user may run them.
func (x *Index) Rights() (commands [][]byte) {
	for _, t := range x.tables {
		shard := t.shards[0]
		commands = append(commands, resp.Command("EVAL", "return 0", "1", shard), resp.Command("ZADD", shard, "0", ""), resp.Command("ZRANGEBYLEX", shard, "+", "-"),
			resp.Command("ZREMRANGEBYLEX", shard, "+", "-"), resp.Command("PEXPIRE", shard, resp.Millis(shardLife)))
	}
	return commands
}

func (x *Index) add(keys [][]byte) error {
	if x == nil {
		return nil
	}
	return x.db.add(addLua, x.stems(keys))
}

// add returns errFull if Redis has refused an entry for lack of memory.
func (d *database) add(script string, all stems) error {
	replies, err := d.Do(all.add(script)...)
	if err == nil && resp.Sum(replies) < int64(len(replies)) {
		return errFull
	}
	return err
}

// stems holds entries without their stamps, by shard.
type stems map[string][]string

func (x *Index) stems(keys [][]byte) stems {
	all := stems{}
	for _, key := range keys {
		all.enter(x, key)
	}
	return all
}

func (s stems) enter(x *Index, key []byte) {
	for _, t := range x.tables {
		if shard, stem, ok := t.place(key); ok {
			s[shard] = append(s[shard], stem)
		}
	}
}

func (s stems) shards() []string { return slices.Collect(maps.Keys(s)) }

func (s stems) keys() (keys [][]byte) {
	for _, some := range s {
		for _, stem := range some {
			keys = append(keys, keyOf(stem))
		}
	}
	return keys
}

func (s stems) add(script string) [][]byte {
	return s.eval(script, resp.Millis(shardLife), newStamp())
}

// eval returns the commands that run a script on each shard, with its stems as the last arguments.
func (s stems) eval(script string, args ...string) (commands [][]byte) {
	for shard, stems := range s {
		for part := range slices.Chunk(stems, pageSize) {
			commands = append(commands, resp.Command(slices.Concat([]string{"EVAL", script, "1", shard}, args, part)...))
		}
	}
	return commands
}

// Track returns a Store that enters each key that it leases. If a key cannot get its entry, the lease is given up, so the key is not cached.
func (x *Index) Track(inner readthrough.Store) readthrough.Store {
	if x == nil {
		return inner
	}
	return trackedStore{inner, x}
}

type trackedStore struct {
	readthrough.Store
	index *Index
}

func (s trackedStore) Acquire(ctx context.Context, refreshBelow time.Duration, leases ...readthrough.Lease) []readthrough.Finding {
	found := s.Store.Acquire(ctx, refreshBelow, leases...)
	d, all := s.index.db, stems{}
	for i, f := range found {
		if f.Err == nil && f.State == readthrough.Granted {
			all.enter(s.index, leases[i].Key)
		}
	}
	failures := map[string]error{} // by key
	for _, a := range onEachNode(d, all, func(some stems) (struct{}, error) { return struct{}{}, d.add(addLua, some) }) {
		if a.err != nil {
			for _, key := range a.stems.keys() {
				failures[string(key)] = a.err
			}
		}
	}
	var lost []readthrough.Lease
	for i, lease := range leases {
		if err := failures[string(lease.Key)]; err != nil && found[i].State == readthrough.Granted {
			lost = append(lost, lease)
			found[i] = readthrough.Finding{State: readthrough.Refused, Text: "the key cannot be indexed: " + err.Error()}
		}
	}
	if lost != nil {
		s.Renew(ctx, 0, lost...)
	}
	return found
}

// globFor matches the keys of all the tables, and perhaps more. A SCAN costs Redis the same whatever it matches, so they share one.
func globFor(tables []*table) string {
	var prefixes []string
	for _, t := range tables {
		prefixes = append(prefixes, t.rule.Prefix)
	}
	return store.GlobFor(prefixes)
}
