package cache

import (
	"bytes"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// maxDelay is how long another command's reply may wait behind a held one. It
// may be what the filler, or the renewal of a lock, is waiting for.
const maxDelay = 50 * time.Millisecond

// hold is one command's wait for its cache-aside keys. The nil hold waits for nothing.
type hold struct {
	call     feature.Call
	signals  feature.HoldSignals
	verdicts chan decision
	pending  int
	end      time.Time
	hurried  bool // it ended for the sake of a reply behind it
	leased   bool // it ended because the reader must fill one of its keys
}

// lineUp puts a command's missing cache-aside keys at their gates. It runs in
// the hook, and so in the order in which Redis answered.
func (s *ruleset) lineUp(call feature.Call, lookups []*lookup) (h *hold) {
	for _, l := range lookups {
		r := l.rule
		if r.readsThrough() || !l.absent {
			continue
		}
		// What is read under WATCH or tracking must be what Redis saw being read.
		if r.Hold > 0 && call.State() == 0 {
			if h == nil {
				h = &hold{call: call, signals: call.Hold(), verdicts: make(chan decision, 2*len(lookups))}
			}
			if end := time.Now().Add(r.Hold); end.After(h.end) {
				h.end = end
			}
			h.pending++
			r.enter(waiter{client: call.Client(), lookup: l, verdicts: h.verdicts})
		}
		r.stats.misses.Inc()
	}
	return h
}

func (h *hold) wait() {
	if h == nil {
		return
	}
	timer := time.NewTimer(time.Until(h.end))
	defer timer.Stop()
	for delaying := h.signals.Delaying; h.pending > 0; {
		select {
		case d := <-h.verdicts:
			if d.lookup.verdict = d.verdict; d.verdict != held {
				h.pending--
			}
			// Waiting for other keys could mean waiting for a caller that waits for this one.
			if h.leased = d.verdict == mustFill; h.leased {
				return
			}
		case <-delaying:
			delaying = nil
			timer.Reset(min(maxDelay, time.Until(h.end)))
		case <-timer.C:
			h.hurried = delaying == nil
			return
		case <-h.signals.Overtaken:
			return
		case <-h.call.Client().Gone():
			return
		}
	}
}

// readAside returns the answer for a cache-aside key once any hold on it has ended.
func (r *rule) readAside(who *reader, l *lookup, h *hold) []byte {
	args, _ := resp.Args(l.request, nil)
	spec := r.set.redis.Commands().Lookup(args)
	if !l.absent {
		return r.refreshAside(who, l, spec, args)
	}
	// The reply that hurried a hold may be the fill's own, which the gate has yet to see.
	if l.verdict == filled || h != nil && h.hurried && (l.verdict == held || l.verdict == undecided && r.Hold > 0) {
		reply := r.readAgain(who, l, spec)
		if !resp.IsError(reply) && !wake.Happened(h.signals.Overtaken) && !bytes.Equal(reply, l.reply) {
			r.stats.holdsFilled.Inc()
			r.stats.coalesced.Inc()
			return reply
		}
	}
	if l.verdict == lapsed || l.verdict == held && !h.leased {
		r.stats.holdsLapsed.Inc()
	}
	r.expectFill(l.key)
	return l.reply
}

func (r *rule) readAgain(who *reader, l *lookup, spec *command.Spec) []byte {
	reply := r.set.redis.Do(*who.identity, l.request)[0]
	switch {
	case resp.IsError(reply):
	case spec.Op() == command.GetValues:
		return resp.Contents(reply)
	case spec.Is(command.Write):
		r.tellLate(lateExtend, l.key)
	}
	return reply
}

// refreshAside gives one reader of an entry near its end an early nil, and everyone else the value.
func (r *rule) refreshAside(who *reader, l *lookup, spec *command.Spec, args [][]byte) []byte {
	// A GETEX with a TTL has just renewed the entry.
	if r.set.locks.has(l.key) || spec.Is(command.Write) && len(args) > 2 {
		return l.reply
	}
	state, life := r.askForLease(leaseDue, l.key)
	if state == cached && life > 0 {
		r.set.due.learn(r, l.key, life)
	}
	if state != granted {
		return l.reply
	}
	r.stats.refreshes.Inc()
	r.expectFill(l.key)
	null := resp.Null(who.identity.Protocol)
	switch {
	case spec.Op() == command.GetHash:
		return append(l.reply[:1], "0\r\n"...)
	case spec.Op() == command.GetFields:
		return append(redcon.AppendArray(nil, len(args)-2), bytes.Repeat(null, len(args)-2)...)
	}
	return null
}

// expectFill is called before the application is told that key is not there.
func (r *rule) expectFill(key []byte) {
	r.stats.loads.Inc()
	r.tellLate(lateMiss, key)
}
