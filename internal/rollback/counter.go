package rollback

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// A counter outlasts any likely outage, and is renewed seldom so that an idle Redis has nothing to save.
	counterLife, counterRenewal = 24 * time.Hour, time.Hour
	// reapSample is how many pinned counters a proxy checks at each renewal.
	reapSample = "1000"
)

// Storage says how a Watch stores its counters. The cache's counters expire, so that a proxy that only caches leaves nothing behind.
// Stock's are pinned, since an evicted counter can take keys off sale.
type Storage bool

const (
	// Expiring counters are keys with an expiry, which Redis may evict.
	Expiring Storage = false
	// Pinned counters are fields of a hash with none, which volatile-* policies keep. Each has a deadline, after which any proxy deletes it.
	Pinned Storage = true
)

// counterOn names a node's counter. On a Cluster it lies in the node's first slot, so a replica that takes over has the same name. The
// name is empty for a node with no slot.
func (w *Watch) counterOn(node string) string {
	for _, tag := range w.redis.SlotTags() {
		if w.redis.PrimaryOf([]byte(tag)) != node {
			continue
		}
		name := command.ReservedPrefix + "acked" + tag
		if w.storage == Expiring {
			name += ":" + w.id
		}
		return name
	}
	return ""
}

func (w *Watch) readCommand(counter string) []byte {
	if w.storage == Pinned {
		return resp.Command("HGET", counter, w.id)
	}
	return resp.Command("GET", counter)
}

func (w *Watch) storeCommand(counter string, latest Serial) []byte {
	if w.storage == Pinned {
		return resp.Command("HSET", counter, w.id, fmt.Sprint(latest, time.Now().Add(counterLife).UnixMilli()))
	}
	return resp.Command("SET", counter, fmt.Sprint(latest), "PX", resp.Millis(counterLife))
}

// parseCounter returns 0 for a text that is no counter. Only a pinned counter has a deadline.
func parseCounter(text string) (_ Serial, deadline time.Time) {
	first, second, _ := strings.Cut(text, " ")
	count, _ := strconv.ParseUint(first, 10, 64)
	millis, _ := strconv.ParseInt(second, 10, 64)
	return Serial(count), time.UnixMilli(millis)
}

// store writes the counter on the connection that has just identified the server. If the write fails, the counter lags, and a later repair
// covers more writes than were lost.
func (w *Watch) store(n *node, counter string, latest Serial) {
	n.stored = time.Now()
	if replies, _ := n.conn.Do(w.storeCommand(counter, latest)); resp.IsError(replies[0]) {
		return
	}
	w.counters.Store(counter, latest)
	if w.storage == Pinned && time.Since(n.reaped) > counterRenewal {
		n.reaped = time.Now()
		reap(n, counter)
	}
}

// reap deletes the pinned counters that are past their deadline. If such a counter's proxy still runs, it stores the counter again.
func reap(n *node, hash string) {
	replies, _ := n.conn.Do(resp.Command("HRANDFIELD", hash, reapSample, "WITHVALUES"))
	if resp.IsError(replies[0]) {
		return
	}
	var lapsed []string
	for field := range slices.Chunk(resp.Texts(replies[0]), 2) {
		if _, deadline := parseCounter(field[1]); time.Now().After(deadline) {
			lapsed = append(lapsed, field[0])
		}
	}
	if len(lapsed) > 0 {
		_, _ = n.conn.Do(resp.Command(append([]string{"HDEL", hash}, lapsed...)...))
	}
}
