package server

import (
	"cmp"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// parallelSteps bounds how many steps of one transaction load or invalidate at once.
const parallelSteps = 128

// transaction follows a MULTI that is open on the private connection. Redis
// does the queueing; this keeps only the steps that need more than relaying.
type transaction struct {
	identity   *upstream.Identity // as it will be at this point of EXEC
	queued     int                // commands that Redis has been sent, guards included
	steps      []queuedStep
	subscribes bool
	replaced   map[feature.Key]bool
	refused    bool        // the proxy has turned a command down
	failed     atomic.Bool // Redis has
}

type queuedStep struct {
	at, guards   int // its place in EXEC's reply, and how many elements behind it are hidden
	load, before func() error
	after        func(reply []byte, guards [][]byte) []byte
	effect       func(reply []byte) // on the connection's state; runs on the dispatcher
}

// Replied is the hook for queued commands.
func (tx *transaction) Replied(_ feature.Call, replies []byte) []byte {
	first, _ := resp.Cut(replies)
	for reply := []byte(nil); len(replies) > 0; {
		if reply, replies = resp.Cut(replies); resp.IsError(reply) {
			tx.failed.Store(true)
			return reply
		}
	}
	return first
}

func (tx *transaction) prepare() error {
	failures := make([]error, len(tx.steps))
	tx.each(func(i int, s *queuedStep) {
		if s.load != nil {
			failures[i] = s.load()
		}
	})
	if err := cmp.Or(failures...); err != nil {
		return err
	}
	tx.each(func(i int, s *queuedStep) {
		if s.before != nil {
			failures[i] = s.before()
		}
	})
	return cmp.Or(failures...)
}

// conclude turns Redis's reply to EXEC into the client's.
func (tx *transaction) conclude(reply []byte) []byte {
	results := resp.Elements(reply)
	ran := reply != nil && len(results) == tx.queued
	tx.each(func(_ int, s *queuedStep) {
		switch {
		case s.after == nil:
		case ran:
			results[s.at] = s.after(results[s.at], results[s.at+1:][:s.guards])
		default:
			s.after(nil, nil)
		}
	})
	if !ran {
		return reply
	}
	var pushes []byte
	for _, s := range tx.steps {
		result, rest := resp.Cut(results[s.at])
		results[s.at], pushes = result, append(pushes, rest...)
		if s.effect != nil {
			s.effect(results[s.at])
		}
		clear(results[s.at+1:][:s.guards])
	}
	return append(resp.Array(slices.DeleteFunc(results, func(result []byte) bool { return result == nil })), pushes...)
}

func (tx *transaction) each(do func(int, *queuedStep)) {
	var group errgroup.Group
	group.SetLimit(parallelSteps)
	for i := range tx.steps {
		group.Go(func() error {
			do(i, &tx.steps[i])
			return nil
		})
	}
	_ = group.Wait()
}
