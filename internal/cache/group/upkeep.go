package group

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// Every upkeepPause, one proxy renews, builds and prunes the shards. An eviction policy counts that as use, so they are seldom evicted.
	upkeepPause = 5 * time.Second
	// firstSample is how many of a shard's entries prune checks in its first round.
	firstSample = 20
	// An entry is kept this long even if its key is absent, since a write or, after a cache-aside miss, a fill may be on its way.
	writeGrace, fillGrace = 10 * time.Second, time.Minute

	// verify runs every verifyPause. If there are only tables of spellings, which rules have by default, it runs far less often.
	verifyPause, spellingsVerifyPause = time.Hour, 24 * time.Hour
	// verify runs again rolloutTime after a start. The proxy that this one replaces may have had other rules, and should be gone by then.
	rolloutTime = time.Minute
	// verify rests restFactor times as long as it works, to leave Redis to the clients.
	restFactor = 4
	// A key gets its entry just after it is written, so verify looks again after entryDelay. Up to straysAtOnce keys share that wait.
	entryDelay, straysAtOnce = 250 * time.Millisecond, 10_000
)

// Maintain looks after the indexes until tasks is closed. remove must delete keys and end their leases, and clear must do so for whole rules.
func (s *Indexes) Maintain(tasks *feature.Tasks, newJudge func() Judge, remove func(db int, keys [][]byte) error, clear func(context.Context, []*policy.Rule) error) {
	ctx := tasks.Context()
	for _, d := range s.databases {
		// Upkeep starts after the first verdicts, since a table that they switch off needs no build.
		tasks.Go(func() {
			d.keepAsking(ctx, newJudge(), clear, func() {
				tasks.Go(func() { d.keepUp(ctx) })
				tasks.Go(func() { d.keepVerifying(ctx, remove) })
				if s.redis.Clustered() {
					tasks.Go(func() { d.watch(ctx) })
				}
			})
		})
	}
}

// Abandon unmarks the tables that next lacks, since this proxy no longer enters its keys there.
func (s *Indexes) Abandon(next *Indexes) {
	for number, d := range s.databases {
		dropped := slices.DeleteFunc(slices.Clone(d.tables), func(t *table) bool {
			kept := next.databases[number]
			return kept != nil && slices.ContainsFunc(kept.tables, func(k *table) bool { return k.shards == t.shards })
		})
		_, _ = d.Do(unmark(dropped)...) // Otherwise a later scan finds the keys that have no entry.
	}
}

func unmark(tables []*table) (commands [][]byte) {
	for _, t := range tables {
		for _, shard := range t.shards {
			commands = append(commands, resp.Command("ZREMRANGEBYLEX", shard, "[!", `("`))
		}
	}
	return commands
}

// UnmarkCommands returns the commands after which no shard of a database is believed until it has been built again.
func (s *Indexes) UnmarkCommands(db int) [][]byte {
	if d := s.databases[db]; d != nil {
		return unmark(d.tables)
	}
	return nil
}

// VerifySoon has the indexes compared with the keys.
func (s *Indexes) VerifySoon() {
	for _, d := range s.databases {
		wake.Signal(d.verifySoon)
	}
}

func (d *database) warn(ctx context.Context, err error) {
	if err != nil && ctx.Err() == nil {
		d.warnings.Warn(d.log, "cannot look after the index of groups and spellings", "db", d.Number, "error", err)
	}
}

func (d *database) keepUp(ctx context.Context) {
	for range wake.Every(ctx, upkeepPause) {
		if len(d.inUse()) == 0 || d.claim(d.nameFor("upkeep"), upkeepPause-time.Second) != "" {
			continue
		}
		incomplete, err := d.marks(nil)
		if len(incomplete) > 0 && d.mayBuild() {
			err = d.awaitBuild(ctx)
		}
		d.warn(ctx, cmp.Or(err, d.prune(ctx)))
	}
}

// prune removes the entries of absent keys from a sample of each shard. It samples a shard again while it removes over a quarter of the
// sample. So most entries are of keys that exist, and the work is in proportion to the keys that have gone.
func (d *database) prune(ctx context.Context) error {
	graces := map[string]time.Duration{} // by shard
	for _, t := range d.inUse() {
		for _, shard := range t.shards {
			if graces[shard] = writeGrace; t.rule.Kind == policy.CacheAside {
				graces[shard] = fillGrace
			}
		}
	}
	for size := firstSample; len(graces) > 0 && ctx.Err() == nil; size = min(2*size, pageSize) {
		shards := slices.Collect(maps.Keys(graces))
		var commands [][]byte
		for _, shard := range shards {
			commands = append(commands, resp.Command("ZRANDMEMBER", shard, strconv.Itoa(size)))
		}
		samples, err := d.Do(commands...)
		if err != nil {
			return err
		}
		for i, shard := range shards {
			sample := resp.Texts(samples[i])
			removed, err := d.removeAbsent(shard, sample, time.Now().Add(-graces[shard]))
			if err != nil {
				return err
			}
			if 4*removed <= len(sample) {
				delete(graces, shard)
			}
		}
	}
	return nil
}

// removeAbsent removes those entries, made before a time, whose keys have no value, lease or negative entry.
func (d *database) removeAbsent(shard string, entries []string, before time.Time) (removed int, err error) {
	var old, absent []string
	var commands [][]byte
	for _, entry := range entries {
		if key, made, ok := parseEntry(entry); ok && made.Before(before) {
			// The lease is checked before the value. A fill turns a lease into a value, so the other order could miss both.
			old, commands = append(old, entry), append(commands, resp.Command("EXISTS", store.Companion(key)), resp.Command("EXISTS", string(key)))
		}
	}
	replies, err := d.Do(commands...)
	if err != nil {
		return 0, err
	}
	for i, entry := range old {
		if string(replies[2*i]) == ":0\r\n" && string(replies[2*i+1]) == ":0\r\n" {
			absent = append(absent, entry)
		}
	}
	if absent != nil {
		_, err = d.Do(removal(shard, absent))
	}
	return len(absent), err
}

// keepVerifying runs verify when it is due or requested. With groups, every start and reload requests it.
// The proxies share the schedule through the key "verified": no scan is due while it exists, and a request deletes it. Each proxy
// remembers when that key is to expire, so that its eviction does not cause a scan.
func (d *database) keepVerifying(ctx context.Context, remove func(db int, keys [][]byte) error) {
	hasGroups := slices.ContainsFunc(d.tables, func(t *table) bool { return t.cut != bySpelling })
	verified, pause := d.nameFor("verified"), spellingsVerifyPause
	var rolledOut <-chan time.Time
	var due time.Time
	if hasGroups {
		pause, rolledOut = verifyPause, time.After(rolloutTime)
	}
	for requested, first := hasGroups, true; ; first = false {
		if requested {
			_, err := d.Do(resp.Command("DEL", verified))
			requested, due = err != nil, time.Time{}
		}
		// The GET keeps the key from being evicted as unused. PTTL does not count as a use.
		replies, err := d.Do(resp.Command("GET", verified), resp.Command("PTTL", verified))
		switch left, _ := resp.Int(replies[1]); {
		case err != nil, len(d.inUse()) == 0:
		case left != noSuchKey:
			due = time.Now().Add(time.Duration(left) * time.Millisecond)
		case !time.Now().Before(due):
			if first {
				rolledOut = time.After(rolloutTime) // The tables may be new.
			}
			_, err = d.alone(ctx, "verify", func() error {
				// The key is set before the scan, so that a request during the scan leads to another scan.
				if _, err := d.Do(resp.Command("EVAL", noteLua, "1", verified, "", resp.Millis(pause))); err != nil {
					return err
				}
				due = time.Now().Add(pause)
				return d.verify(ctx, remove)
			})
			// A scan that failed is due again soon. The key gets a short expiry and is not deleted, so that the other proxies learn the
			// new time. A scan that was refused would only be refused again.
			if d.warn(ctx, err); err != nil && !acl.Refused(err) {
				_, err = d.Do(resp.Command("PEXPIRE", verified, resp.Millis(2*upkeepPause)))
				requested, due = requested || err != nil, time.Time{}
			}
		}
		select {
		case <-time.After(upkeepPause):
		case <-rolledOut:
			requested = true
		case <-d.verifySoon:
			requested = true
		case <-ctx.Done():
			return
		}
	}
}

// noSuchKey is PTTL's answer for an absent key.
const noSuchKey = -2

// noteLua sets a key for a while, even if Redis is out of memory.
const noteLua = "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])"

// verify scans for strays: keys that have no entry in a complete shard. They were written straight to Redis, by a script that does not
// declare them or through a proxy with other rules, or a Cluster moved them during a build. Only a scan can find such keys.
//
// A stray may have missed an invalidation, so it is invalidated. Under a cache-aside rule that is not recomputable it may be a lock or a
// session, so it only gets an entry.
func (d *database) verify(ctx context.Context, remove func(db int, keys [][]byte) error) error {
	if incomplete, err := d.marks(nil); err != nil || len(incomplete) == len(d.inUse())*shardCount {
		return err
	}
	var suspects []member
	reserved := d.reserves(ctx)
	settle := func() error {
		if len(suspects) == 0 || !wake.Sleep(ctx, entryDelay) {
			return ctx.Err()
		}
		strays, err := d.lacking(suspects)
		if suspects = nil; err != nil || len(strays) == 0 {
			return err
		}
		var keys [][]byte
		var kept []member
		for _, m := range strays {
			if m.rule.Kind == policy.ReadThrough || m.rule.Recomputable {
				keys = append(keys, m.key)
			} else {
				kept = append(kept, m)
			}
		}
		toEnter := d.stems(kept)
		if err = d.addWithin(ctx, reserved, toEnter); errors.Is(err, errFull) {
			err = d.giveUp(toEnter.shards())
		}
		if err != nil || keys == nil {
			return err
		}
		d.log.Info("invalidating keys that were stored without the index of groups and spellings", "db", d.Number, "keys", len(keys))
		return remove(d.Number, keys)
	}
	rested := time.Now()
	err := d.indexes.scan(ctx, d.Number, d.tables, func(found []member) error {
		// A cache-aside companion holds no value, and may outlive its key's entry.
		lacking, err := d.lacking(slices.DeleteFunc(found, func(m member) bool { return m.byCompanion && m.rule.Kind == policy.CacheAside }))
		wake.Sleep(ctx, min(restFactor*time.Since(rested), time.Second))
		if suspects = append(suspects, lacking...); err == nil && len(suspects) >= straysAtOnce {
			err = settle()
		}
		rested = time.Now()
		return err
	})
	if err != nil {
		return err
	}
	return settle()
}

// lacking returns those members that a complete shard has no entry for.
func (d *database) lacking(members []member) ([]member, error) {
	missing := map[string]bool{}
	err := d.lookUp(d.stems(members), func(_, mark string, stems []string) {
		if mark == completeMark {
			for _, stem := range stems {
				missing[string(keyOf(stem))] = true
			}
		}
	})
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(members, func(m member) bool { return !missing[string(m.key)] }), nil
}
