package local

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// heartbeat is how often each primary is asked whether it is there and whether its users have changed.
	heartbeat = 200 * time.Millisecond
	// longestPause is the longest wait before a primary that refuses tracking is asked again.
	longestPause = 5 * time.Second
)

var listUsers = resp.Command("ACL", "LIST")

// tracker asks each primary to report changes to the keys of rules with local. While a primary does not, its keys have no
// copies.
type tracker struct {
	copies *Copies
	redis  *upstream.Redis
	log    *slog.Logger
	db     int    // a database that the proxy's user may select
	track  []byte // the CLIENT TRACKING command

	tracking sync.Map    // maps each primary that reports its changes to its *listener
	warned   atomic.Bool // a refusal has been logged since a primary last accepted tracking
	tasks    *feature.Tasks
}

// trackCommand returns the command that asks for the changes which matter to cfg, or nil if no rule has local.
func trackCommand(cfg *policy.Config) []byte {
	var prefixes []string
	for _, r := range cfg.Rules {
		if r.Local > 0 {
			prefixes = append(prefixes, r.Prefix)
		}
		if r.Local > 0 && r.NegativeTTL > 0 {
			prefixes = append(prefixes, command.CompanionPrefixes("")...)
		}
	}
	if prefixes == nil {
		return nil
	}
	args, last := []string{"CLIENT", "TRACKING", "ON", "BCAST"}, ""
	// Redis refuses prefixes that overlap. In sorted order, a prefix is followed directly by those that it covers, which are
	// skipped.
	for i, prefix := range slices.Sorted(slices.Values(prefixes)) {
		if i == 0 || !strings.HasPrefix(prefix, last) {
			args, last = append(args, "PREFIX", prefix), prefix
		}
	}
	return resp.Command(args...)
}

// Start returns an empty set of copies for the rules of cfg, or nil if none has local.
func Start(redis *upstream.Redis, log *slog.Logger, cfg *policy.Config) *Copies {
	track, epoch := trackCommand(cfg), time.Now()
	if track == nil {
		return nil
	}
	copies := newCopies(cfg.LocalMemory, func() time.Duration { return time.Since(epoch) })
	t := &tracker{copies: copies, redis: redis, log: log, db: cfg.Redis.DB, track: track, tasks: feature.NewTasks()}
	copies.tracker, copies.tracks = t, t.tracks
	t.tasks.Go(t.run)
	return copies
}

// Check reports whether each primary lets the proxy's user track keys, if a rule of cfg needs that.
func Check(redis *upstream.Redis, cfg *policy.Config) []feature.Check {
	track, check := trackCommand(cfg), feature.Check{Name: "local copies"}
	if track == nil {
		return nil
	}
	for _, node := range redis.Primaries() {
		conn := redis.Open(node, redis.OwnIdentity(cfg.Redis.DB, 3), nil)
		if replies, _ := conn.Do(track); resp.IsError(replies[0]) {
			check.Err = refusal(replies[0])
		}
		conn.Close()
	}
	return []feature.Check{check}
}

func refusal(reply []byte) error {
	return fmt.Errorf("local copies need HELLO 3 and CLIENT TRACKING: %s", resp.Text(reply))
}

func (t *tracker) tracks(key []byte) bool {
	_, tracking := t.tracking.Load(t.redis.PrimaryOf(key))
	return tracking
}

// share returns the fraction of the primaries that report their changes.
func (t *tracker) share() float64 {
	primaries, tracking := t.redis.Primaries(), 0
	for _, node := range primaries {
		if _, ok := t.tracking.Load(node); ok {
			tracking++
		}
	}
	return float64(tracking) / float64(len(primaries))
}

// run keeps one goroutine listening to each primary.
func (t *tracker) run() {
	t.redis.AwaitCommands()
	listening := map[string]context.CancelFunc{}
	for range wake.Every(t.tasks.Context(), heartbeat) {
		t.copies.tidy()
		primaries := t.redis.Primaries()
		for node, stop := range listening {
			if !slices.Contains(primaries, node) {
				stop()
				delete(listening, node)
			}
		}
		for _, node := range primaries {
			if listening[node] == nil {
				ctx, stop := context.WithCancel(t.tasks.Context())
				listening[node] = stop
				t.tasks.Go(func() { t.keepListening(ctx, node) })
			}
		}
	}
}

// keepListening keeps a primary tracking until ctx ends. After a refusal it asks again on the same connection, with growing
// pauses.
func (t *tracker) keepListening(ctx context.Context, node string) {
	var l *listener
	for pause := heartbeat; ; pause = min(2*pause, longestPause) {
		if l == nil || l.conn.Dead() {
			l = &listener{copies: t.copies}
			l.connected, l.lost = context.WithCancel(ctx)
			l.conn = t.redis.Open(node, t.redis.OwnIdentity(t.db, 3), l)
		}
		cancelClose := context.AfterFunc(ctx, l.conn.Close)
		if replies, _ := l.conn.Do(t.track, listUsers); !resp.IsError(replies[0]) {
			t.warned.Store(false)
			t.listen(l, node, replies[1])
			pause = heartbeat
		} else if ctx.Err() == nil && !t.warned.Swap(true) {
			t.log.Warn("no local copies, since Redis is not tracking", "error", refusal(replies[0]))
		}
		if !wake.Sleep(ctx, pause) {
			return
		}
		cancelClose()
	}
}

// listen lets a primary's keys have copies until its connection is lost.
func (t *tracker) listen(l *listener, node string, users []byte) {
	// A read may have been redirected to this node before it was tracking, and no notice would come for that copy.
	t.copies.Flush()
	t.tracking.Store(node, l)
	defer t.copies.Flush()
	defer t.tracking.CompareAndDelete(node, l)

	// Redis sends no notice when a user's rights change, so ACL LIST is polled, and any change drops all copies. If the proxy's
	// user may not run it, a PING only checks that the connection is alive.
	question := listUsers
	if resp.IsError(users) {
		question = resp.Ping
	}
	for wake.Sleep(l.connected, heartbeat) {
		if replies, _ := l.conn.Do(question); !bytes.Equal(replies[0], users) {
			users = replies[0]
			t.copies.Flush()
		}
	}
}

// listener is the upstream.Owner of the connection on which one primary broadcasts.
type listener struct {
	copies    *Copies
	conn      *upstream.Conn
	connected context.Context // ends when conn is lost
	lost      context.CancelFunc
}

func (l *listener) Unsolicited(frame []byte, awaited bool) (upstream.Flusher, bool) {
	if frame[0] != '>' {
		return nil, !awaited
	}
	kind, keys := resp.Cut(resp.Contents(frame))
	if string(resp.Text(kind)) != "invalidate" {
		return nil, true
	}
	if resp.IsNull(keys) {
		l.copies.Flush()
	}
	for _, name := range resp.Elements(keys) {
		key := resp.Text(name)
		// A negative entry is stored in the key's companion, so a change to the companion drops the key's copies.
		if _, owner, ok := command.CompanionOwner(string(key)); ok {
			key = owner
		}
		l.copies.Drop(key)
	}
	return nil, true
}

func (l *listener) Patient() bool { return false }

func (l *listener) Backlog() <-chan struct{} { return nil }

func (l *listener) Lost() { l.lost() }
