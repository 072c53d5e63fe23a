package base

import (
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/policy"
)

// RememberedKeys bounds a table of keys in the proxy's memory.
const RememberedKeys = 250_000

// DueTable schedules the refreshes of all rules of one configuration. The zero value is empty.
//
// It starts no timer. It tells a reader when to ask Redis about a key's remaining life, which is called a check.
// An ordinary hit therefore sends Redis only the read, and a key that nobody reads is not refreshed.
type DueTable struct {
	entries *otter.Cache[dueKey, dueEntry]
}

type dueKey struct {
	rule int
	key  feature.Key
}

// dueEntry is one key's schedule. Its times count from the creation of its DueTimes.
type dueEntry struct {
	check time.Duration
	// Only Expect sets these: when the key expires, and how long before that it is due.
	expiry, lead time.Duration
}

// DueTimes is one rule's part of a DueTable. Any goroutine may use it.
//
// A read-through rule refreshes every key, so a key that is not in the table is checked at its next read.
// A cache-aside rule refreshes only the keys that were passed to Expect.
type DueTimes struct {
	// Below is the remaining life below which a read refreshes a read-through entry.
	Below time.Duration

	entries  *otter.Cache[dueKey, dueEntry]
	rule     int
	everyKey bool
	now      func() time.Duration
}

// For returns a rule's part of the table, or nil if the rule refreshes nothing.
func (t *DueTable) For(rule *policy.Rule, now func() time.Time) *DueTimes {
	below := rule.RefreshAhead + rule.StaleFor
	if below == 0 && !rule.LearnsRefresh {
		return nil
	}
	if t.entries == nil {
		t.entries = otter.Must(&otter.Options[dueKey, dueEntry]{MaximumSize: RememberedKeys})
	}
	created := now()
	return &DueTimes{
		Below: below, entries: t.entries, rule: rule.Index, everyKey: rule.Kind == policy.ReadThrough,
		now: func() time.Duration { return now().Sub(created) },
	}
}

func (d *DueTimes) id(key []byte) dueKey { return dueKey{d.rule, feature.KeyOf(key)} }

// Ahead reports whether key has a check scheduled in the future.
func (d *DueTimes) Ahead(key []byte) bool {
	e, known := d.entries.GetIfPresent(d.id(key))
	return known && d.now() < e.check
}

// Reached reports whether the caller should check key now. If so, it postpones the next check, so that other readers do not check too.
func (d *DueTimes) Reached(key []byte) bool {
	if d == nil {
		return false
	}
	id := d.id(key)
	e, known := d.entries.GetIfPresent(id)
	if !known && !d.everyKey {
		return false
	}
	now := d.now()
	switch {
	case known && now < e.check:
		return false
	case d.everyKey:
		e.check = now + d.Pause()
	case now > e.expiry:
		d.entries.Invalidate(id)
		return false
	default:
		e.check = now + pauseWithin(e.lead)
	}
	d.entries.Set(id, e)
	return true
}

// Pause is the time between two checks of a read-through key that stays due, as when its refresh fails.
func (d *DueTimes) Pause() time.Duration { return pauseWithin(d.Below) }

func pauseWithin(lead time.Duration) time.Duration { return min(lead/4, time.Second) }

// Expect schedules a cache-aside key that has life left, and is due for the last lead of that life.
func (d *DueTimes) Expect(key []byte, life, lead time.Duration) {
	expiry := d.now() + life
	d.entries.Set(d.id(key), dueEntry{expiry - lead, expiry, lead})
}

// Lead returns the lead that Expect was given for key, unless the key has been forgotten since.
func (d *DueTimes) Lead(key []byte) (_ time.Duration, known bool) {
	e, known := d.entries.GetIfPresent(d.id(key))
	return e.lead, known
}

// Filled schedules a read-through entry that this proxy has just stored.
func (d *DueTimes) Filled(key []byte, life time.Duration) {
	if d != nil {
		d.entries.Set(d.id(key), d.entryFor(life))
	}
}

// Learn schedules a read-through entry whose life a check has found. A key that was forgotten meanwhile has been written, and stays forgotten.
func (d *DueTimes) Learn(key []byte, life time.Duration) {
	d.entries.ComputeIfPresent(d.id(key), func(dueEntry) (dueEntry, otter.ComputeOp) { return d.entryFor(life), otter.WriteOp })
}

// Forget removes key from the table.
func (d *DueTimes) Forget(key []byte) {
	if d != nil {
		d.entries.Invalidate(d.id(key))
	}
}

func (d *DueTimes) entryFor(life time.Duration) dueEntry {
	wait := life - d.Below
	// Another proxy may replace the entry with a shorter-lived one, so check again half way.
	if wait > d.Below/2 {
		wait /= 2
	}
	return dueEntry{check: d.now() + wait}
}
