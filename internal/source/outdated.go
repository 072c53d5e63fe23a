package source

import (
	"context"
	"maps"
	"sort"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// A loadLog holds about maxLogSize bytes. Each load counts as loadSize plus the length of its key.
	maxLogSize, loadSize = 8 << 20, 64
	// maxLogAge limits the keys that a failover invalidates at once. A source on a replica is never seen writable,
	// so that would otherwise be every key it has loaded. The rules of older loads are swept gradually instead.
	maxLogAge = time.Minute
)

// Outdated is what may have been loaded from a server after another had taken its place. Its rules may be of an earlier configuration.
type Outdated struct {
	Keys  []LoadedKey
	Rules []*policy.Rule // that have had more such loads than Keys lists
}

// LoadedKey is a key, and the rule that loaded it.
type LoadedKey struct {
	Rule *policy.Rule
	Key  string
}

// AwaitOutdated waits until a source has left a server, or ctx ends. All sets of a registry share one list,
// and each key or rule in it is returned only once.
func (s *Set) AwaitOutdated(ctx context.Context) (Outdated, error) {
	select {
	case <-s.outdated.ready:
	case <-ctx.Done():
		return Outdated{}, ctx.Err()
	}
	s.outdated.mu.Lock()
	defer s.outdated.mu.Unlock()
	taken := s.outdated.pending
	s.outdated.pending = Outdated{}
	return taken, nil
}

// mailbox collects what is outdated until AwaitOutdated takes it.
type mailbox struct {
	ready   chan struct{}
	mu      sync.Mutex
	pending Outdated
}

func (m *mailbox) add(more Outdated) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.pending.Keys, m.pending.Rules = append(m.pending.Keys, more.Keys...), append(m.pending.Rules, more.Rules...)
	wake.Signal(m.ready)
}

// loadLog is a source's latest loads, in the order in which they ended.
type loadLog struct {
	loads     []loggedLoad
	size      int
	forgotten map[string]loggedLoad // by the rule's name, the last load that has been trimmed
}

type loggedLoad struct {
	LoadedKey
	ended time.Time
}

func (l *loadLog) isEmpty() bool { return len(l.loads) == 0 && len(l.forgotten) == 0 }

func (l *loadLog) add(key LoadedKey, now time.Time) {
	l.loads, l.size = append(l.loads, loggedLoad{key, now}), l.size+loadSize+len(key.Key)
	l.trim(now)
}

func (l *loadLog) trim(now time.Time) {
	for len(l.loads) > 0 && (l.size > maxLogSize || now.Sub(l.loads[0].ended) > maxLogAge) {
		if l.forgotten == nil {
			l.forgotten = map[string]loggedLoad{}
		}
		l.forgotten[l.loads[0].Rule.Name] = l.loads[0]
		l.drop(1)
	}
}

func (l *loadLog) drop(n int) {
	for _, load := range l.loads[:n] {
		l.size -= loadSize + len(load.Key)
	}
	clear(l.loads[:n])
	l.loads = l.loads[n:]
}

func (l *loadLog) dropBefore(moment time.Time) {
	l.drop(sort.Search(len(l.loads), func(i int) bool { return !l.loads[i].ended.Before(moment) }))
	maps.DeleteFunc(l.forgotten, func(_ string, last loggedLoad) bool { return last.ended.Before(moment) })
}

// take empties the log.
func (l *loadLog) take(now time.Time) (all Outdated) {
	l.trim(now)
	for _, load := range l.loads {
		all.Keys = append(all.Keys, load.LoadedKey)
	}
	for _, last := range l.forgotten {
		all.Rules = append(all.Rules, last.Rule)
	}
	*l = loadLog{}
	return all
}
