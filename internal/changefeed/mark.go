package changefeed

import (
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// markTTL removes the marks of rules that are no longer in use.
const markTTL = 7 * 24 * time.Hour

//go:embed mark.lua
var markLua string

// The fields of the reply of mark.lua. Only some replies have the last two.
const (
	groupField = iota
	followerField
	countField
	positionField
	replicationIDField
	evictionsField
)

var errMarkLost = errors.New("the feed's mark in Redis is not as this proxy left it")

// mark records in Redis how far a feed's deletes have reached it. It is stored with the cached keys, so whatever brings old
// keys back, such as a restart from a snapshot, sets the mark back too. The follower then notices, and the rules are cleared.
// In a Cluster that holds only for the mark's own node.
type mark struct {
	group    string // random, so that each Redis gets its own slot or lock in the database
	follower string
	count    string // rises with each write, so that a mark that has gone back is noticed
	position backend.Position
}

// markKey returns the name of a source's mark. It differs between configurations that delete different keys for the
// source's changes, so that each has its own stream while one is being rolled out beside the other.
func markKey(cfg *policy.Config, source string) string {
	var affected []*policy.Rule
	for _, r := range cfg.Rules {
		if slices.ContainsFunc(r.InvalidateOn, func(t policy.Trigger) bool { return t.Source.Name == source }) {
			affected = append(append(affected, r), cfg.DependentRules(r)...)
		}
	}
	digest := sha256.New()
	fmt.Fprintln(digest, source)
	for _, r := range cfg.Rules {
		overlaps := func(a *policy.Rule) bool {
			return a.DB == r.DB && (strings.HasPrefix(a.Prefix, r.Prefix) || strings.HasPrefix(r.Prefix, a.Prefix))
		}
		if !slices.ContainsFunc(affected, overlaps) {
			continue
		}
		fmt.Fprintf(digest, "%d %q %q %q %t %q\n", r.DB, r.Prefix, r.Params, r.Kind, r.LateFillTTL > 0, r.AlsoInvalidate)
		for _, t := range r.InvalidateOn {
			if t.Source.Name == source {
				describeTrigger(digest, t)
			}
		}
	}
	return fmt.Sprintf("%sfeed:%x", command.ReservedPrefix, digest.Sum(nil)[:8])
}

// describeTrigger leaves out the settings that are not used, so that a new one changes no mark's key.
func describeTrigger(out io.Writer, t policy.Trigger) {
	fmt.Fprintf(out, "%q %v\n", t.Table, t.Key)
	if t.Columns != nil {
		fmt.Fprintf(out, "columns %q\n", slices.Sorted(slices.Values(t.Columns)))
	}
	if t.Query != nil {
		fmt.Fprintf(out, "query %q\n", t.Query.SQL)
	}
	if t.Lookup != nil {
		fmt.Fprintf(out, "lookup %q\n", t.Lookup.SQL)
	}
}

// markStore is where one mark lies. One goroutine uses it at a time.
type markStore struct {
	redis *upstream.Redis
	db    int
	key   string
	// These are from Redis's INFO, when the mark was claimed or last restored. If the mark goes missing,
	// mark.lua compares them to tell an eviction from a restart or a flush.
	replicationID, evictions string
}

// read returns the mark. If there is none, it creates a blank one with the group.
func (m *markStore) read(group string) (mark, error) { return m.run(group) }

// write stores a follower and a position. It fails with errMarkLost unless Redis still has last, has a later write of the
// same follower, or has merely evicted the mark.
func (m *markStore) write(last mark, follower string, position backend.Position) (mark, error) {
	return m.run(last.group, last.follower, last.count, follower, string(position), m.replicationID, m.evictions)
}

// run does not use go-redis, whose automatic retry could hide a restart of Redis between some deletes and the write of their mark.
func (m *markStore) run(args ...string) (mark, error) {
	eval := resp.Command(append([]string{"EVAL", markLua, "1", m.key, fmt.Sprint(markTTL.Milliseconds())}, args...)...)
	reply := m.redis.Do(m.redis.OwnIdentity(m.db, 2), eval)[0]
	switch {
	case resp.IsError(reply):
		return mark{}, errors.New(string(resp.Text(reply)))
	case resp.IsNull(reply):
		return mark{}, errMarkLost
	}
	fields := resp.Texts(reply)
	if len(fields) > evictionsField {
		m.replicationID, m.evictions = fields[replicationIDField], fields[evictionsField]
	}
	return mark{fields[groupField], fields[followerField], fields[countField], backend.Position(fields[positionField])}, nil
}
