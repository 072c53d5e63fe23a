package local

import (
	"fmt"
	"hash/maphash"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// heartbeat is how often each primary is asked whether it is there and whether its users have changed.
const heartbeat = 200 * time.Millisecond

// longestPause is the most time between two tries for a primary that does not track.
const longestPause = 5 * time.Second

var (
	listUsers = resp.Command("ACL", "LIST")
	ping      = resp.Command("PING")
)

// tracker has each primary broadcast its changes. While one does not, its keys have no copies.
type tracker struct {
	log       *slog.Logger
	warned    atomic.Bool // since a primary last began to track
	db        int         // one that the proxy's user may select
	subscribe []byte
	keyOf     func(name []byte) []byte

	followed sync.Map // node to struct{}
	stop     chan struct{}
	flushed  chan struct{}
	running  sync.WaitGroup
}

func (c *Copies) startTracking(log *slog.Logger, prefixes []string, keyOf func([]byte) []byte) {
	c.log, c.keyOf, c.stop, c.flushed = log, keyOf, make(chan struct{}), make(chan struct{}, 1)
	c.subscribe = trackCommand(prefixes)
	c.running.Go(c.followPrimaries)
}

func trackCommand(prefixes []string) []byte {
	args, last := []string{"CLIENT", "TRACKING", "ON", "BCAST"}, ""
	// Redis refuses prefixes that overlap. In order, each comes right after any that covers it.
	for i, prefix := range slices.Sorted(slices.Values(prefixes)) {
		if i == 0 || !strings.HasPrefix(prefix, last) {
			args, last = append(args, "PREFIX", prefix), prefix
		}
	}
	return resp.Command(args...)
}

func refusal(reply []byte) error {
	return fmt.Errorf("local copies need HELLO 3 and CLIENT TRACKING: %s", resp.Text(reply))
}

// Check reports whether each primary lets the proxy's user track keys.
func Check(redis *upstream.Redis, db int) error {
	for _, node := range redis.Primaries() {
		conn := redis.Open(node, redis.OwnIdentity(db, 3), nil)
		replies, _ := conn.Do(trackCommand([]string{command.ReservedPrefix}))
		conn.Close()
		if resp.IsError(replies[0]) {
			return refusal(replies[0])
		}
	}
	return nil
}

// Close stops the tracking, and with it the copies.
func (c *Copies) Close() {
	close(c.stop)
	c.running.Wait()
}

func (c *Copies) follows(key []byte) bool {
	_, followed := c.followed.Load(c.redis.PrimaryOf(key))
	return followed
}

// Following returns the share of the primaries whose changes are being followed.
func (c *Copies) Following() float64 {
	primaries, followed := c.redis.Primaries(), 0
	for _, node := range primaries {
		if _, ok := c.followed.Load(node); ok {
			followed++
		}
	}
	return float64(followed) / float64(len(primaries))
}

func (c *Copies) followPrimaries() {
	c.redis.AwaitCommands()
	followers := map[string]*follower{}
	pauses := map[string]time.Duration{} // by primary; they grow while it does not track
	for tick := time.Tick(heartbeat); ; {
		c.scarce.Store(c.byKey.WeightedSize() > c.byKey.GetMaximum()/2)
		primaries := c.redis.Primaries()
		maps.DeleteFunc(followers, func(node string, f *follower) bool {
			if !slices.Contains(primaries, node) {
				f.conn.Close()
			}
			if f.ended.Load() {
				pauses[node] = f.pause
			}
			return f.ended.Load()
		})
		for _, node := range primaries {
			if followers[node] == nil {
				f := &follower{copies: c, lost: make(chan struct{}), pause: pauses[node]}
				f.conn, followers[node] = c.redis.Open(node, c.redis.OwnIdentity(c.db, 3), f), f
				c.running.Go(func() { f.follow(node) })
			}
		}
		select {
		case <-tick:
		case <-c.flushed:
			c.byKey.InvalidateAll() // They are dead already. This frees their memory.
			<-tick
		case <-c.stop:
			for _, f := range followers {
				f.conn.Close()
			}
			return
		}
	}
}

// follower is the connection on which one primary broadcasts.
type follower struct {
	copies *Copies
	conn   *upstream.Conn
	lost   chan struct{}
	ended  atomic.Bool
	pause  time.Duration // after the last refusal
}

func (f *follower) follow(node string) {
	c := f.copies
	defer f.ended.Store(true)
	defer f.conn.Close()
	replies, _ := f.conn.Do(c.subscribe, listUsers)
	// A refusal may be lifted, so the question is repeated, on the same connection if that lasts.
	for resp.IsError(replies[0]) {
		if !c.warned.Swap(true) {
			c.log.Warn("no local copies, since Redis is not tracking", "error", refusal(replies[0]))
		}
		f.pause = min(max(2*f.pause, heartbeat), longestPause)
		select {
		case <-time.After(f.pause):
		case <-c.stop:
			return
		}
		if f.conn.Dead() {
			return
		}
		replies, _ = f.conn.Do(c.subscribe, listUsers)
	}
	f.pause = 0
	c.warned.Store(false)
	// A read may have been redirected to this node before it was known.
	c.Flush()
	c.followed.Store(node, struct{}{})
	defer c.Flush()
	defer c.followed.Delete(node)

	// Redis sends no notice when a user's rights change, so the list is watched, if the proxy may see it.
	question, users := listUsers, maphash.Bytes(seed, replies[1])
	if resp.IsError(replies[1]) {
		question = ping
	}
	for tick := time.Tick(heartbeat); ; {
		select {
		case <-tick:
		case <-f.lost:
			return
		}
		replies, _ := f.conn.Do(question)
		if now := maphash.Bytes(seed, replies[0]); now != users {
			users = now
			c.Flush()
		}
	}
}

func (f *follower) Unsolicited(frame []byte, awaited bool) (upstream.Flusher, bool) {
	if frame[0] != '>' {
		return nil, !awaited
	}
	kind, keys := resp.Cut(resp.Contents(frame))
	if string(resp.Text(kind)) != "invalidate" {
		return nil, true
	}
	if resp.IsNull(keys) {
		f.copies.Flush()
	}
	for name, rest := []byte(nil), resp.Contents(keys); len(rest) > 0; {
		name, rest = resp.Cut(rest)
		f.copies.Drop(f.copies.keyOf(resp.Text(name)))
	}
	return nil, true
}

func (f *follower) Patient() bool { return false }

func (f *follower) Backlog() <-chan struct{} { return nil }

func (f *follower) Lost() { close(f.lost) }
