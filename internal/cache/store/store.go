// Package store is how cache rules reach Redis on the proxy's own credentials, and how they name their companion keys.
package store

import (
	"context"
	"fmt"
	"regexp"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// Companion names the key that holds key's lease or negative entry.
func Companion(key []byte) string { return command.Companion("", key) }

// Unlink returns the commands that delete keys and void their loads. The lease goes first, so that no fill can
// follow the key's delete. They are separate commands because a Cluster that is moving the slot may have the two on different nodes.
func Unlink(keys ...[]byte) (commands [][]byte) {
	for _, key := range keys {
		commands = append(commands, resp.Command("UNLINK", Companion(key)), resp.Command("UNLINK", string(key)))
	}
	return commands
}

var globSpecials = regexp.MustCompile(`[\\*?\[\]]`)

// GlobFor returns one Redis glob for all the keys that start with any of the prefixes. It may match others too.
func GlobFor(prefixes []string) string {
	common := prefixes[0]
	for _, prefix := range prefixes {
		for !strings.HasPrefix(prefix, common) {
			common = common[:len(common)-1]
		}
	}
	return globSpecials.ReplaceAllString(common, `\$0`) + "*"
}

// DB is one database of Redis.
type DB struct {
	Redis  *upstream.Redis
	Number int
}

// Client returns a go-redis client. It may send a command twice, so it is for idempotent commands only.
func (db DB) Client() redis.UniversalClient { return db.Redis.Own(db.Number) }

func (db DB) identity() upstream.Identity {
	own := db.Redis.OwnIdentity(db.Number, 2)
	own.Apart = true
	return own
}

// DoEach is upstream.Redis.DoEach on the same connection as Do.
func (db DB) DoEach(raw []byte, commands int, take func(reply []byte)) {
	db.Redis.DoEach(db.identity(), raw, commands, take)
}

// Do sends commands at most once. The error is for the first that failed.
func (db DB) Do(commands ...[]byte) (replies [][]byte, err error) {
	if len(commands) == 0 {
		return nil, nil
	}
	replies = db.Redis.Do(db.identity(), commands...)
	if err = resp.Err(replies...); err != nil && !resp.IsOwnError(resp.Error(err)) {
		err = fmt.Errorf("the proxy's own command was refused: %w", err)
	}
	return replies, err
}

// Scan lists the companions of the keys that match glob, and then those keys. A load that was running at the start either still
// has its lease in the first pass, or has filled its key before the second. A single pass could visit the key while it is
// absent, and the lease after it is gone.
func (db DB) Scan(ctx context.Context, glob string, page func(names []string, companions bool) error) error {
	if err := db.Redis.Scan(ctx, db.Number, command.CompanionGlob(glob), func(names []string) error { return page(names, true) }); err != nil {
		return err
	}
	return db.Redis.Scan(ctx, db.Number, glob, func(names []string) error { return page(names, false) })
}
