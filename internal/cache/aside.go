package cache

import (
	"bytes"
	"errors"
	"strings"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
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
}

// lineUp puts a command's missing cache-aside keys at their gates. It runs in
// the hook, and so in the order in which Redis answered.
func (s *ruleset) lineUp(call feature.Call, lookups []*lookup) (h *hold) {
	for _, l := range lookups {
		// What is read under WATCH or tracking must be what Redis saw being read.
		if r := l.rule; r.readsThrough() || !l.absent || r.Hold == 0 || call.State() != 0 {
			continue
		}
		if h == nil {
			h = &hold{call: call, signals: call.Hold(), verdicts: make(chan decision, len(lookups))}
		}
		if end := time.Now().Add(l.rule.Hold); end.After(h.end) {
			h.end = end
		}
		h.pending++
		l.verdict = lapsed
		l.rule.enter(waiter{seat: call.Client().Seat(), lookup: l, verdicts: h.verdicts})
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
			h.pending--
			// Waiting for other keys could mean waiting for a caller that waits for this one.
			if d.lookup.verdict = d.verdict; d.verdict == mustFill {
				return
			}
		case <-delaying:
			delaying = nil
			timer.Reset(min(maxDelay, time.Until(h.end)))
		case <-timer.C:
			return
		case <-h.signals.Overtaken:
			return
		case <-h.call.Client().Gone():
			return
		}
	}
}

func (h *hold) overtaken() bool {
	select {
	case <-h.signals.Overtaken:
		return true
	default:
		return false
	}
}

// readAside returns the answer for a cache-aside key once any hold on it has ended.
func (r *rule) readAside(who *reader, l *lookup, h *hold) []byte {
	args, _ := resp.Args(l.request, nil)
	if !l.absent {
		return r.refreshAside(who, l, args)
	}
	r.stats.misses.Inc()
	switch l.verdict {
	case filled:
		reply := r.set.redis.Do(*who.identity, l.request)[0]
		if resp.Is(args[0], "mget") && !resp.IsError(reply) {
			reply = resp.Contents(reply)
		}
		if !resp.IsError(reply) && !h.overtaken() && string(reply) != string(l.reply) {
			r.stats.holdsFilled.Inc()
			r.stats.coalesced.Inc()
			return reply
		}
	case lapsed:
		r.stats.holdsLapsed.Inc()
	}
	r.expectFill(l.key)
	return l.reply
}

// refreshAside gives one reader of an entry near its end an early nil, and everyone else the value.
func (r *rule) refreshAside(who *reader, l *lookup, args [][]byte) []byte {
	state, life := r.askForLease(l.key, earlyLease, r.refreshBelow)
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
	case resp.Is(args[0], "hgetall"):
		return append(l.reply[:1], "0\r\n"...)
	case resp.Is(args[0], "hmget"):
		return append(redcon.AppendArray(nil, len(args)-2), bytes.Repeat(null, len(args)-2)...)
	}
	return null
}

// earlyLease starts the companion of a key for which an early nil is outstanding.
const earlyLease = "E"

// claimEarlyNil reports whether a write to key is the first since an early nil.
func (r *rule) claimEarlyNil(key []byte) bool {
	own := r.set.redis.Own(r.DB)
	holder := own.Get(r.context(), companion(key)).Val()
	if !strings.HasPrefix(holder, earlyLease) {
		return false
	}
	claimed, _ := renewScript.Run(r.context(), own, []string{companion(key)}, holder, 0).Bool()
	return claimed
}

// expectFill is called before the application is told that key is not there.
func (r *rule) expectFill(key []byte) {
	r.stats.loads.Inc()
	if r.LateFillTTL > 0 {
		if failure := r.set.run(r.DB, [][]byte{r.lateCommand(lateMiss, key)}); failure != nil {
			r.warn("cannot note a miss for late_fill_ttl", errors.New(string(resp.Text(failure))))
		}
	}
}
