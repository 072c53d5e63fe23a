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
	// ErrFeedChanged ends a stream whose tables have been altered. The next stream deals with that.
	ErrFeedChanged = errors.New("the followed tables have been altered")
)

// A Feed reports which keys a source's commits outdate, by the rules' invalidate_on.
// A feed and its stream are for one goroutine, except where a method says otherwise.
type Feed interface {
	// Verify reports what keeps the feed from being followed, with the SQL that mends it. It creates nothing.
	Verify(ctx context.Context) error
	// Follow creates what the feed needs in the database, and opens its stream. Callers that give the
	// same group share one stream: while one has it, the others get [ErrFollowed]. The stream covers
	// every commit after the given position. Where it cannot, it begins by outdating whole rules.
	Follow(ctx context.Context, group string, after Position) (Stream, error)
	// Close releases the feed's connection. The stream, if any, must be closed first.
	Close()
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
}

// Change outdates a key, or every key of a rule.
type Change struct {
	Rule      *policy.Rule
	Key       []byte // nil for every key; it holds whatever the row does, so it may not fall under Rule
	Committed time.Time
}

// trigger is one entry of a rule's invalidate_on.
type trigger struct {
	policy.Trigger
	rule *policy.Rule
}

// Feeds returns the feed of each source that an invalidate_on names, by the source's name.
// A feed connects when it is first used.
func Feeds(cfg *policy.Config) map[string]Feed {
	triggers := map[*policy.Source][]trigger{}
	for _, rule := range cfg.Rules {
		for _, t := range rule.InvalidateOn {
			triggers[t.Source] = append(triggers[t.Source], trigger{t, rule})
		}
	}
	feeds := map[string]Feed{}
	for source, list := range triggers {
		feeds[source.Name] = newPostgresFeed(source, list)
	}
	return feeds
}
