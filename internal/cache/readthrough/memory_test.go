package readthrough_test

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
)

// memory is a Store that does what the scripts do, for strings. TestBothStoresAnswerAlike holds it to them.
type memory struct {
	mu         sync.Mutex
	entries    map[string]expiring
	companions map[string]expiring
	removed    map[string]int // by key: the entries, leases and negative entries that writes have removed

	// These break it on purpose, to show that the checks notice.
	fillsBlindly, leasesToAll bool
}

type expiring struct {
	text string
	end  time.Time
}

func (e expiring) asLease() readthrough.Finding {
	return readthrough.Finding{State: readthrough.Leased, Text: e.text[1:], Life: time.Until(e.end)}
}

const negative = "N"

func newMemory() *memory {
	return &memory{entries: map[string]expiring{}, companions: map[string]expiring{}, removed: map[string]int{}}
}

func live(in map[string]expiring, key []byte) (e expiring, ok bool) {
	if e = in[string(key)]; time.Now().Before(e.end) {
		return e, true
	}
	return expiring{}, false
}

func (m *memory) get(key []byte) (string, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	e, ok := live(m.entries, key)
	return e.text, ok
}

func (m *memory) remove(from map[string]expiring, key []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, ok := live(from, key); ok {
		m.removed[string(key)]++
	}
	delete(from, string(key))
}

func (m *memory) fingerprint(key []byte) string {
	if e, ok := live(m.entries, key); ok {
		return fmt.Sprint(e.end.UnixNano(), e.text)
	}
	return ""
}

func (m *memory) Acquire(_ context.Context, refreshBelow time.Duration, leases ...readthrough.Lease) (all []readthrough.Finding) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range leases {
		entry, cached := live(m.entries, l.Key)
		holder, held := live(m.companions, l.Key)
		var found readthrough.Finding
		switch {
		case refreshBelow > 0 && (!cached || time.Until(entry.end) > refreshBelow):
			found = readthrough.Finding{State: readthrough.Cached, Life: time.Until(entry.end)}
		case refreshBelow == 0 && cached:
			found = readthrough.Finding{State: readthrough.Cached, Text: entry.text, Life: time.Until(entry.end)}
		case holder.text == negative && !cached:
			found = readthrough.Finding{State: readthrough.Negative, Life: time.Until(holder.end)}
		case held && holder.text != negative && holder.text != "L"+l.Token && !m.leasesToAll:
			found = holder.asLease()
		default:
			m.companions[string(l.Key)] = expiring{"L" + l.Token, time.Now().Add(5 * time.Second)}
			found = readthrough.Finding{State: readthrough.Granted, Text: m.fingerprint(l.Key)}
		}
		all = append(all, found)
	}
	return all
}

func (*memory) Node([]byte) string { return "" }

func (m *memory) Peek(_ context.Context, keys ...[]byte) []readthrough.Finding {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := make([]readthrough.Finding, len(keys))
	for i, key := range keys {
		if holder, held := live(m.companions, key); held && holder.text != negative {
			all[i] = holder.asLease()
		}
	}
	return all
}

func (m *memory) Negatives(_ context.Context, keys ...[]byte) (all []bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		holder, _ := live(m.companions, key)
		all = append(all, holder.text == negative)
	}
	return all
}

func (m *memory) Fill(_ context.Context, fills ...readthrough.Fill) []readthrough.Filled {
	m.mu.Lock()
	defer m.mu.Unlock()
	all := make([]readthrough.Filled, len(fills))
	for i, f := range fills {
		key := string(f.Key)
		if holder, _ := live(m.companions, f.Key); holder.text != "L"+f.Token && !m.fillsBlindly {
			all[i].Voided = true
			continue
		}
		delete(m.companions, key)
		switch {
		case m.fingerprint(f.Key) != f.Fingerprint:
			all[i].Voided = true
		case f.Missing:
			delete(m.entries, key)
			m.companions[key] = expiring{negative, time.Now().Add(f.Life)}
		default:
			m.entries[key] = expiring{string(f.Value), time.Now().Add(f.Life)}
		}
	}
	return all
}

func (m *memory) Renew(_ context.Context, life time.Duration, leases ...readthrough.Lease) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, l := range leases {
		if holder, _ := live(m.companions, l.Key); holder.text == "L"+l.Token {
			m.companions[string(l.Key)] = expiring{holder.text, time.Now().Add(life)}
		}
	}
}

func (m *memory) Drop(_ context.Context, keys ...[]byte) error {
	for _, key := range keys {
		m.remove(m.companions, key)
		m.remove(m.entries, key)
	}
	return nil
}

func (m *memory) DropNegatives(_ context.Context, keys ...[]byte) (leased []bool, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range keys {
		holder, held := live(m.companions, key)
		if holder.text == negative {
			delete(m.companions, string(key))
		}
		leased = append(leased, held && holder.text != negative)
	}
	return leased, nil
}

func (m *memory) Stage(context.Context, []byte, string, backend.Value) (string, error) {
	panic("a string is stored without staging")
}

func (m *memory) Discard(context.Context, string) { panic("nothing was staged") }
