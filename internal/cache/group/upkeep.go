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
	// This often one proxy renews, builds and prunes the shards. To an eviction policy, that also keeps them in use.
	upkeepPause = 5 * time.Second
	// firstSample is how many of a shard's entries are tried at first.
	firstSample = 20
	// An entry is kept so long even if its key is absent, since a write or, after a cache-aside miss, a fill may be on its way.
	writeGrace, fillGrace = 10 * time.Second, time.Minute

	// The index is compared with the keys this often, or far less often if it has only spellings, which no rule has asked for.
	verifyPause, spellingsVerifyPause = time.Hour, 24 * time.Hour
	// By this time after a start, the proxy that this one replaces, which may not have kept the index, should be gone.
	rolloutTime = time.Minute
	// That scan rests so many times as long as it works.
	restFactor = 4
	// A key that lacks an entry has this long to get it. So many such keys share one wait.
	entryDelay, straysAtOnce = 250 * time.Millisecond, 10_000
)

// Maintain looks after the indexes until tasks is closed. remove must delete keys and end their leases, and clear must do so for whole rules.
func (s *Indexes) Maintain(tasks *feature.Tasks, newJudge func() Judge, remove func(db int, keys [][]byte) error, clear func(context.Context, []*policy.Rule) error) {
	ctx := tasks.Context()
	for _, d := range s.databases {
		// The rest waits for the first verdicts, which may spare it a build.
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

// prune removes the entries of absent keys from a sample of each shard, and goes on with a shard while over a quarter of its sample is such.
// So most entries are of keys that exist, and the work is in proportion to the keys that have gone.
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
			// In this order, since a fill turns a lease into a value.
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

// keepVerifying shares the schedule with the other proxies by a key that is there while no scan is due.
// It remembers when that key was to expire, so that its eviction leads to no scan.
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
		// Unlike PTTL, GET counts as a use of the key.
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
				// It is set first, so that a request that comes during the scan leads to another.
				if _, err := d.Do(resp.Command("EVAL", noteLua, "1", verified, "", resp.Millis(pause))); err != nil {
					return err
				}
				due = time.Now().Add(pause)
				return d.verify(ctx, remove)
			})
			// A scan that was cut short is due again, once the other proxies have seen that. One that was refused would only be refused again.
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
