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

// transaction tracks a MULTI that is open on the private connection. Redis queues the commands. The proxy keeps only the steps,
// which are the commands that need work before or after EXEC.
type transaction struct {
	identity   *upstream.Identity // the identity under which the next queued command will run
	queued     int                // how many commands Redis has been sent, guards included
	steps      []queuedStep
	subscribes bool // a subscribe or unsubscribe command is queued
	replaced   map[feature.Key]bool
	refused    bool        // the proxy has refused a command, so EXEC must abort
	failed     atomic.Bool // Redis has refused a command, and will abort EXEC
}

// queuedStep is what is left to do at EXEC for a feature.Step, or for a command that changes the connection's state.
type queuedStep struct {
	at, guards   int // its index in EXEC's reply, and how many results after that belong to its guards
	load, before func() error
	after        func(reply []byte, guards [][]byte) []byte
	effect       func(reply []byte) // records a change to the connection's state; runs on the dispatcher
}

// Replied implements feature.Hook for a queued command and its guards. The client gets the first error among their replies, or
// else the command's QUEUED.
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

// prepare runs every step's load, and then every step's before. So nothing is invalidated if a load fails.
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

// conclude runs every step's after, and turns Redis's reply to EXEC into the client's. A nil reply means that the outcome is
// unknown.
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
