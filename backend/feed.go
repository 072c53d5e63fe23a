package backend

import (
	"context"
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	// ErrFollowed says that another member of the group has the feed's stream.
	ErrFollowed = errors.New("another proxy follows the feed")
	// ErrReopen ends a stream for a cause that the next stream deals with, such as an altered table.
	ErrReopen = errors.New("the stream must be opened again")
	// ErrNoRoom says that the database has no room for one more stream.
	ErrNoRoom = errors.New("no room for another stream")
)

// A Feed reports which keys a source's commits outdate, by the rules' invalidate_on.
// A feed and its stream are for one goroutine, except where a method says otherwise.
type Feed interface {
	// Verify reports what keeps the feed from being followed, with the SQL that repairs it. Each warning is
	// something that makes the feed outdate more keys than it needs to. Verify creates nothing.
	Verify(ctx context.Context) (warnings []string, err error)
	// Follow creates what the feed needs in the database, and opens its stream. group is a random name that the proxies
	// of one Redis share: while one of them has the stream, the others get [ErrFollowed]. The stream covers every commit
	// after the given position. If it cannot, it begins by outdating whole rules.
	Follow(ctx context.Context, group string, after Position) (Stream, error)
	// Close releases the feed's connection. The stream, if any, must be closed first.
	Close()
}

// A Remover is a [Feed] that creates something in the database.
type Remover interface {
	// Remove is called in place of Follow when this proxy is to follow no more. It waits a moment for another member of
	// the group to take the stream. If none does, it removes what only that group needs. After an error it may be called again.
	Remove(ctx context.Context, group string) error
}

// A Bystander is a [Feed] that can tell at little cost that Follow would return [ErrFollowed].
type Bystander interface {
	// Followed reports whether another member of the group has the stream. It reports false if it cannot tell.
	Followed(ctx context.Context, group string) bool
}

// A Stream gives each change at least once. It stays open, in bounded memory, however slowly it is read.
type Stream interface {
	// Next waits for changes that the database's readers can see, or returns none after about a second.
	// An error ends the stream.
	Next(ctx context.Context) (Changes, error)
	// Confirm lets the database forget everything up to a position that Next gave. Any goroutine may call it.
	Confirm(Position)
	Close()
}

// Position is a place in a feed, as text that can be stored. Empty is no place.
type Position string

// Changes is a part of a stream. It may hold several transactions, or a part of one.
type Changes struct {
	List []Change
	// Reached, unless empty, is a position up to which the stream has now given every change.
	Reached Position
	// HeldSince is the commit time of the oldest change that readers cannot see yet, or zero.
	HeldSince time.Time
	// CaughtUp is the latest time, by this host's clock, before which the stream is known to have read every
	// commit. It moves about once a second while the stream keeps up. It is zero until the first such time.
	CaughtUp time.Time
	// Lacking, unless nil, says why some of the triggers' tables are not being followed.
	Lacking error
	// Redefined says that a statement may have changed the definition of one of the triggers' tables or views,
	// and that readers can see the change.
	Redefined bool
}

// Change outdates a key, a group, what a lookup finds or, with neither Key nor Lookup, every key of a rule.
type Change struct {
	Rule      *policy.Rule
	Key       []byte // made of the row's values, so it may be a key of another rule or of none
	Group     bool   // Key is the beginning of a group's keys
	Lookup    *Lookup
	Committed time.Time
	// Cause says, for the log, why every key of the rule is outdated. It is empty if the rule asks for that.
	Cause string
}

// Lookup is an entry's lookup, to be run for one version of a changed row.
type Lookup struct {
	Query  *policy.Query
	Key    *policy.KeyTemplate
	Values []RowValue // for Query's Names; each is text or NULL
}

// Trigger is one entry of a rule's invalidate_on.
type Trigger struct {
	policy.Trigger
	Rule *policy.Rule
	// Lineage names the queries and written entries that the feed's triggers come from. It is empty if no trigger is derived,
	// and otherwise the same for all. What the feed creates in the database must be named after it and not after the
	// tables, because a migration can change the tables but not the Lineage.
	Lineage string
	// Views are those of the [Derivation] that the trigger comes from. A change to such a view outdates the rule,
	// even if the change is undone before Derive sees it.
	Views []string
}
