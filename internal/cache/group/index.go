// Package group finds the cached keys of a group, and the other spellings of a key, without scanning the database.
//
// It keeps an index in Redis. Three things make that safe on a Cluster, where no step can change both a key and its entry:
//
//   - A key gets a new entry after it is leased or written, and before its query starts or its write is acknowledged.
//   - An entry is removed only if it is unchanged since before its key was deleted, or seen to be absent.
//   - A shard is believed only while it holds the mark of a scan that has filled it, which is lost with it.
package group

import (
	"context"
	_ "embed"
	"log/slog"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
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

	// A key that is there must get its entry, even if it has taken the last of the memory.
	forceAddLua = "#!lua flags=allow-oom\n" + addLua
)

// Needs lists the commands, beside those of any cache rule, that a rule with an Index needs.
const Needs = "SCAN EXISTS UNLINK ZADD ZREM ZSCORE ZRANGEBYLEX ZREMRANGEBYLEX ZRANDMEMBER"

// Indexed reports whether a rule has an Index.
func Indexed(cfg *policy.Config, rule *policy.Rule) bool {
	return rule.HasSpellings() || len(cfg.GroupsOf(rule)) > 0
}

// Indexes is the indexes of one configuration. Any goroutine may use it.
type Indexes struct {
	redis     *upstream.Redis
	config    *policy.Config
	byRule    map[*policy.Rule]*Index
	databases map[int]*database
}

// Index is the index of one rule. A rule that needs none has nil, whose Add does nothing.
type Index struct {
	db        store.DB
	tables    []*table
	spellings *table // one of tables, or nil
}

// New returns the indexes of cfg. The scans that it starts end with tasks.
func New(redis *upstream.Redis, log *slog.Logger, tasks *feature.Tasks, cfg *policy.Config) *Indexes {
	s := &Indexes{redis: redis, config: cfg, byRule: map[*policy.Rule]*Index{}, databases: map[int]*database{}}
	for _, rule := range cfg.Rules {
		if !Indexed(cfg, rule) {
			continue
		}
		x := &Index{db: store.DB{Redis: redis, Number: rule.DB}}
		for _, literals := range cfg.GroupsOf(rule) {
			if c := cutOf(literals); !slices.ContainsFunc(x.tables, func(t *table) bool { return t.cut == c }) {
				x.tables = append(x.tables, newTable(rule, c))
			}
		}
		if rule.HasSpellings() {
			x.spellings = newTable(rule, bySpelling)
			x.tables = append(x.tables, x.spellings)
		}
		if s.databases[rule.DB] == nil {
			s.databases[rule.DB] = &database{DB: x.db, indexes: s, log: log, tasks: tasks, verifySoon: make(chan struct{}, 1)}
		}
		s.byRule[rule] = x
		s.databases[rule.DB].tables = append(s.databases[rule.DB].tables, x.tables...)
	}
	return s
}

// Of returns a rule's Index, or nil.
func (s *Indexes) Of(rule *policy.Rule) *Index { return s.byRule[rule] }

// HasSpellings is the rule's, and cheaper.
func (x *Index) HasSpellings() bool { return x != nil && x.spellings != nil }

// Add enters keys that have just been leased or written.
func (x *Index) Add(keys ...[]byte) error { return x.add(forceAddLua, keys) }

// Expect enters keys that may be written soon. While Redis is out of memory, and so would refuse that, it does nothing.
func (x *Index) Expect(keys ...[]byte) error { return x.add(addLua, keys) }

// ExpectCommands returns the commands that Expect sends.
func (x *Index) ExpectCommands(keys ...[]byte) [][]byte { return x.stems(keys).add(addLua) }

// Rights returns examples of what the commands of ExpectCommands do, for asking Redis whether a user may run them.
func (x *Index) Rights() (commands [][]byte) {
	for _, t := range x.tables {
		shard := t.shards[0]
		commands = append(commands, resp.Command("EVAL", "return 0", "1", shard), resp.Command("ZADD", shard, "0", ""),
			resp.Command("ZREMRANGEBYLEX", shard, "+", "-"), resp.Command("PEXPIRE", shard, store.Millis(shardLife)))
	}
	return commands
}

func (x *Index) add(script string, keys [][]byte) error {
	if x == nil {
		return nil
	}
	_, err := x.db.Do(x.stems(keys).add(script)...)
	return err
}

// stems holds entries less their stamps, by shard.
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

func (s stems) add(script string) [][]byte {
	return s.eval(script, store.Millis(shardLife), newStamp())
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

// Track returns a Store that enters each key which it leases, and gives the lease up if it cannot.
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
	var granted []readthrough.Lease
	var keys [][]byte
	for i, f := range found {
		if f.Err == nil && f.State == readthrough.Granted {
			granted, keys = append(granted, leases[i]), append(keys, leases[i].Key)
		}
	}
	if err := s.index.Add(keys...); err != nil {
		s.Renew(ctx, 0, granted...)
		for i, f := range found {
			if f.Err == nil && f.State == readthrough.Granted {
				found[i] = readthrough.Finding{State: readthrough.Refused, Text: "the key cannot be indexed: " + err.Error()}
			}
		}
	}
	return found
}

func texts(reply []byte) (all []string) {
	for _, element := range resp.Elements(reply) {
		all = append(all, string(resp.Text(element)))
	}
	return all
}

// globFor matches the keys of all the tables, and perhaps more. A SCAN costs Redis the same whatever it matches, so they share one.
func globFor(tables []*table) string {
	var prefixes []string
	for _, t := range tables {
		prefixes = append(prefixes, t.rule.Prefix)
	}
	return store.GlobFor(prefixes)
}
