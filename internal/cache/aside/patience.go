package aside

import (
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

const (
	// defaultPatience is below the shortest read timeout in common use, which is Rails's second.
	defaultPatience = 900 * time.Millisecond
	// A client that leaves sooner than shortestTimeout has not timed out.
	shortestTimeout = 50 * time.Millisecond
	// A hang-up may be a cancelled request or a deploy. So it is believed only briefly, and for longer each time that it recurs after the same wait.
	firstTimeoutMemory, timeoutGrowth, longestTimeoutMemory = time.Minute, 12, 24 * time.Hour
)

// library is a client library that names itself, with a wait that is safely below its default read timeout.
type library struct {
	name     string
	patience time.Duration
}

// The last entry matches every name.
var libraries = [...]library{
	{"redis-py", 4 * time.Second}, {"ioredis", 4 * time.Second}, {"node-redis", 4 * time.Second},
	{"lettuce", 4 * time.Second}, {"rueidis", 4 * time.Second}, {"se.redis", 4 * time.Second},
	{"go-redis", 2500 * time.Millisecond}, {"jedis", 1800 * time.Millisecond}, {"", defaultPatience},
}

func libraryOf(peer feature.Peer) int {
	name := strings.ToLower(peer.Library)
	return slices.IndexFunc(libraries[:], func(l library) bool { return strings.HasPrefix(name, l.name) })
}

// timeouts has, for each library, the wait that its clients have shown by hanging up while they were held.
type timeouts [len(libraries)]atomic.Pointer[timeout]

type timeout struct {
	waited, memory time.Duration
	until          time.Time
}

func (t *timeouts) noteHangUp(peer feature.Peer, waited time.Duration, now time.Time) {
	place, memory := &t[libraryOf(peer)], firstTimeoutMemory
	if last := place.Load(); last != nil && (waited-last.waited).Abs() < waited/4 && now.Sub(last.until) < longestTimeoutMemory {
		if now.Before(last.until) {
			return
		}
		memory = min(timeoutGrowth*last.memory, longestTimeoutMemory)
	}
	place.Store(&timeout{waited, memory, now.Add(memory)})
}

// patience returns limit, unless the client's library has been seen to give up sooner.
func (t *timeouts) patience(peer feature.Peer, limit time.Duration, now time.Time) time.Duration {
	if seen := t[libraryOf(peer)].Load(); seen != nil && now.Before(seen.until) {
		return min(limit, seen.waited*4/5-releaseGrace)
	}
	return limit
}
