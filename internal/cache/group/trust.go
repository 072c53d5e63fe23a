package group

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// This file lets writes under a read-through rule go on while its table of spellings is incomplete or refused. Such a table is called vetted.
//
// An invalidation then deletes only the keys that have entries. A key with no entry is deleted before it is read (Vet), or by the build. A
// proxy skips that check for trustTime after it has seen the shard complete. So an invalidation that finds a shard incomplete waits until
// trustTime has passed, and no proxy can still be skipping the check.

const (
	trustTime = 500 * time.Millisecond
	// refusedMark stands for the mark of a shard that the proxy's user may not use. It is never stored.
	refusedMark = "refused"
)

// epoch turns monotonic times into numbers.
var epoch = time.Now()

// sighting is what this proxy has last seen of a shard.
type sighting struct {
	trustedUntil atomic.Int64 // since epoch

	mu    sync.Mutex
	mark  string
	since time.Time // when it first saw the mark
}

// note records the mark that a command has found. asked is when the command was sent.
func (s *sighting) note(mark string, asked time.Time) {
	if mark == completeMark {
		s.trustedUntil.Store(int64(asked.Sub(epoch) + trustTime))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	// Each build has a new mark, so a shard that still has the same mark has not been complete in between, and since can stay. A shard
	// with no mark may have been complete in between, unless the proxy's user cannot write marks.
	if mark == "" && s.mark != refusedMark || mark != "" && mark != s.mark {
		s.mark, s.since = mark, time.Now()
	}
}

// distrustedAt is for a shard that has just been found incomplete. It returns the time by which every proxy has stopped trusting the shard.
func (s *sighting) distrustedAt() time.Time {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.mark == completeMark {
		return time.Now().Add(trustTime)
	}
	return s.since.Add(trustTime)
}

func (s *sighting) wasComplete() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.mark == completeMark
}

func (d *database) vettedShards() (shards []string) {
	for _, t := range d.tables {
		if t.vetted() {
			shards = append(shards, t.shards[:]...)
		}
	}
	return shards
}

// watch renews the sightings of a Cluster's vetted shards until ctx ends. Readers rely on the last sighting while a shard's node is silent.
func (d *database) watch(ctx context.Context) {
	all := stems{}
	for _, shard := range d.vettedShards() {
		all[shard] = []string{""}
	}
	for range wake.Every(ctx, upkeepPause) {
		onEachNode(d, all, d.unlisted)
	}
}

// vetted reports whether the table holds the spellings of a read-through rule. Its keys may be deleted at any time, so a key with no entry
// is deleted rather than served.
func (t *table) vetted() bool { return t.cut == bySpelling && t.rule.Kind == policy.ReadThrough }

// Doubts reports whether key must go through Vet before its value is used.
func (x *Index) Doubts(key []byte) bool {
	if !x.HasSpellings() || !x.spellings.vetted() {
		return false
	}
	// Most keys are in the plain spelling, which this test shows without folding them.
	text := key[len(x.spellings.rule.Prefix):]
	if !bytes.Contains(text, []byte("ss")) && !slices.ContainsFunc(text, func(c byte) bool { return c <= ' ' || c >= unicode.MaxASCII || 'A' <= c && c <= 'Z' }) {
		return false
	}
	set, _ := x.spellings.setOf(string(key))
	return set != string(key) && int64(time.Since(epoch)) >= x.db.sightings[x.spellings.shardOf(set)].trustedUntil.Load()
}

// Vet deletes those of the keys that an invalidation may have missed, and returns them. It takes keys that Doubts has reported.
func (x *Index) Vet(ctx context.Context, keys [][]byte) (deleted [][]byte, err error) {
	d, all := x.db, stems{}
	_ = d.recall() // Without the notes, every rule has its spellings.
	for _, key := range keys {
		if shard, stem, ok := x.spellings.place(key); ok {
			all[shard] = append(all[shard], stem)
		}
	}
	suspects, answered := d.suspects(all)
	// In a small database the build ends at once. Waiting for it spares the keys whose entries are just being added.
	if answered && len(suspects) > 0 && d.awaitBuildUntil(ctx, d.distrustedAt(suspects.shards())) {
		suspects, _ = d.suspects(all)
	}
	deleted = suspects.keys()
	_, err = d.Do(store.Unlink(deleted...)...)
	return deleted, err
}

// suspects returns the stems that have no entry, or may have none. A shard whose Cluster node is out of reach is taken to be as it was
// last seen. That is safe because an invalidation that cannot reach the shard is not acknowledged.
func (d *database) suspects(all stems) (suspects stems, answered bool) {
	suspects, answered = stems{}, true
	for _, a := range onEachNode(d, all, d.unlisted) {
		if a.err == nil {
			maps.Copy(suspects, a.result)
			continue
		}
		answered = false
		for shard, some := range a.stems {
			if !d.Redis.Clustered() || acl.Refused(a.err) || !d.sightings[shard].wasComplete() {
				suspects[shard] = some
			}
		}
	}
	return suspects, answered
}

// unlisted returns the stems that have no entry in a shard that is not complete.
func (d *database) unlisted(all stems) (stems, error) {
	unlisted := stems{}
	err := d.lookUp(all, func(shard, mark string, missing []string) {
		if mark != completeMark && len(missing) > 0 {
			unlisted[shard] = append(unlisted[shard], missing...)
		}
	})
	return unlisted, err
}

// lookUp calls found with each shard's mark, and with the stems that have no entry there.
func (d *database) lookUp(all stems, found func(shard, mark string, missing []string)) error {
	var shards []string
	var commands [][]byte
	for shard, some := range all {
		for _, command := range (stems{shard: some}).eval(missingLua) {
			shards, commands = append(shards, shard), append(commands, command)
		}
	}
	asked := time.Now()
	replies, err := d.Do(commands...)
	if err != nil {
		return err
	}
	for i, reply := range replies {
		answer := resp.Texts(reply)
		d.sightings[shards[i]].note(answer[0], asked)
		found(shards[i], answer[0], answer[1:])
	}
	return nil
}

func (d *database) distrustedAt(shards []string) (last time.Time) {
	for _, shard := range shards {
		if at := d.sightings[shard].distrustedAt(); at.After(last) {
			last = at
		}
	}
	return last
}

// awaitBuildUntil reports whether a build has ended by the deadline.
func (d *database) awaitBuildUntil(ctx context.Context, deadline time.Time) bool {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return ctx.Err() == nil && d.mayBuild() && d.awaitBuild(ctx) == nil
}

// invalidateVetted is Invalidate for sets of vetted tables. It waits for trustTime at most.
func (q *Search) invalidateVetted(ctx context.Context, d *database, sets []*wanted, remove func(keys [][]byte) error) error {
	var removeErr error
	// pass invalidates the keys that have entries. It keeps in sets only those whose shards are not complete, and returns those shards.
	pass := func() (shards []string, err error) {
		left, err := q.throughIndex(d, slices.Clone(sets), func(keys [][]byte) error {
			removeErr = remove(keys)
			return removeErr
		})
		if err == nil {
			sets = left
			err = d.ensureMarks(sets)
		}
		for _, w := range sets {
			shards = append(shards, w.table.shardOf(w.name))
		}
		if removeErr == nil && acl.Refused(err) {
			err = d.discard(ctx, shards, err)
		}
		return shards, err
	}

	shards, err := pass()
	if err != nil || shards == nil {
		return err
	}
	deadline := d.distrustedAt(shards)
	if !time.Now().Before(deadline) {
		return nil
	}
	if d.awaitBuildUntil(ctx, deadline) {
		if shards, err = pass(); err != nil || shards == nil {
			return err
		}
	}
	if !wake.Sleep(ctx, time.Until(deadline)) {
		return ctx.Err()
	}
	_, err = pass() // A proxy that still trusted a key may have given it an entry.
	return err
}

// ensureMarks marks the shards if one of the sets' shards has no mark, so that the next invalidation can tell how long it has been incomplete.
func (d *database) ensureMarks(sets []*wanted) (err error) {
	if slices.ContainsFunc(sets, func(w *wanted) bool { return w.unmarked }) {
		_, err = d.marks(nil)
	}
	return err
}

// discard deletes shards that an invalidation was not allowed to read, so that they are built anew once the user has the rights.
func (d *database) discard(ctx context.Context, shards []string, cause error) error {
	d.warn(ctx, cause)
	var commands [][]byte
	for _, shard := range shards {
		d.sightings[shard].note(refusedMark, time.Now())
		commands = append(commands, resp.Command("DEL", shard))
	}
	if _, err := d.Do(commands...); !acl.Refused(err) {
		return err
	}
	return nil
}
