package rollback

import (
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// repairBatch is how many commands share a round trip.
const repairBatch = 1000

// Loss is a primary that may lack writes.
type Loss struct {
	// Kept is the counter that the primary has now: it surely has every write up to that number. It is 0 if the counter is gone.
	Kept Serial
	// Stored is the last value that the counter is known to have had. If Stored is above Kept, Redis has surely lost something.
	Stored Serial
	// Evident is false if the only sign is a lost connection and no counter.
	Evident bool

	redis *upstream.Redis
	node  string
	slots []bool // nil outside a Cluster
}

func (w *Watch) lossOn(node string, s server, counter string) *Loss {
	l := &Loss{Kept: s.counter, Evident: s.process != "" || s.counter > 0, redis: w.redis, node: node}
	if stored, known := w.counters.Load(counter); known {
		l.Stored = stored.(Serial)
	}
	if w.redis.Clustered() {
		l.slots = make([]bool, command.Slots)
		for slot := range l.slots {
			l.slots[slot] = w.redis.PrimaryOf([]byte(command.SlotTag(slot))) == node
		}
	}
	return l
}

// Covers reports whether key belonged to that primary when the loss was found.
func (l *Loss) Covers(key []byte) bool { return l.slots == nil || l.slots[command.Slot(key)] }

// Overlaps reports whether both losses cover some key.
func (l *Loss) Overlaps(other *Loss) bool {
	for slot, covered := range l.slots {
		if covered && other.slots[slot] {
			return true
		}
	}
	return l.slots == nil
}

// Do runs commands on that primary, ahead of those that wait for the repair.
// A key that is on another node, or of another type, gives an error reply but no error.
func (l *Loss) Do(ctx context.Context, db int, commands [][]byte) (all [][]byte, _ error) {
	if len(commands) == 0 {
		return nil, nil
	}
	conn := l.redis.OpenUnchecked(l.node, l.redis.OwnIdentity(db, 2), nil)
	defer conn.Close()
	defer context.AfterFunc(ctx, conn.Close)()
	for batch := range slices.Chunk(commands, repairBatch) {
		replies, _ := conn.Do(batch...)
		for _, reply := range replies {
			switch {
			case isStarting(reply):
				return nil, errStarting
			case resp.IsError(reply) && !slices.ContainsFunc(harmless, func(code string) bool { return resp.HasCode(reply, code) }):
				return nil, resp.Err(reply)
			}
		}
		all = append(all, replies...)
	}
	return all, nil
}

var harmless = []string{"MOVED", "ASK", "CLUSTERDOWN", "WRONGTYPE"}
