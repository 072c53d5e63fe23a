// Package command knows what each Redis command does to keys and to its connection. A Table combines the server's reply to
// COMMAND with the built-in lists in builtin.go and role.go. The package also computes Cluster slots, and names the proxy's own
// keys.
package command

import (
	"iter"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Flags describe a command.
type Flags uint16

const (
	// Shared commands get exactly one reply, never block and leave no state
	// behind, so they may travel on a connection that other clients use.
	Shared Flags = 1 << iota
	// Write commands may change keys.
	Write
	// Grows marks a write that may create its key.
	Grows
	// Blocking commands wait for other clients, and must be ended when their own client leaves.
	Blocking
	// Slow commands may leave Redis silent past the timeout.
	Slow
	// Script commands run the client's code on the keys that they declare.
	Script
	// Opaque commands are unknown or belong to a module: they may block, or leave state behind.
	Opaque
)

// Type is the kind of value that a command works on.
type Type uint8

// The types that the proxy caches.
const (
	AnyType Type = iota
	String
	Hash
	SortedSet
)

// Access is what a command does to one key.
type Access uint8

// From least to most destructive.
const (
	Reads Access = iota
	Updates
	Overwrites
	Removes
)

// Spec describes one command or subcommand. It never changes.
type Spec struct {
	Name  string // in lower case; "client|id" for a subcommand; empty if unknown
	Flags Flags
	Type  Type
	Role  Role

	meaning
	keys        []keyRange
	subcommands index // the entry with the empty name stands for any unknown subcommand
	unblocked   *Spec // the same command without the option BLOCK
}

// Is reports whether the command has any of the flags.
func (s *Spec) Is(flags Flags) bool { return s.Flags&flags != 0 }

// HasKeys reports whether the command can take keys.
func (s *Spec) HasKeys() bool { return len(s.keys) > 0 }

// keyRange is one of Redis's key specifications.
type keyRange struct {
	access  Access
	start   int    // index of the first key or of the count; with keyword, where its search starts
	keyword string // the keys follow this argument
	last    int    // relative to the first key; negative counts from the end
	step    int
	limit   int  // the keys take 1/limit of the remaining arguments
	counted bool // an argument gives the number of keys
	countAt int  // the index of that argument, relative to start
	firstAt int  // the index of the first counted key, relative to start
}

// Keys yields the index in args of each key, and what the command does to it.
func (s *Spec) Keys(args [][]byte) iter.Seq2[int, Access] {
	return func(yield func(int, Access) bool) {
		for i := range s.keys {
			r := &s.keys[i]
			first, last := r.locate(args)
			for at := first; at <= last; at += r.step {
				if !yield(at, r.access) {
					return
				}
			}
		}
	}
}

// locate returns the first and last key's index, or an empty range.
func (r *keyRange) locate(args [][]byte) (first, last int) {
	first = r.start
	if r.keyword != "" {
		first = r.afterKeyword(args)
	}
	switch {
	case first <= 0 || first+r.countAt >= len(args):
		return 1, 0
	case r.counted:
		count, ok := resp.ParseInt(args[first+r.countAt])
		if !ok || count < 0 || count > int64(len(args)) {
			return 1, 0
		}
		first += r.firstAt
		last = first + (int(count)-1)*r.step
	case r.last >= 0:
		last = first + r.last
	case r.limit > 1:
		last = first + (len(args)-first)/r.limit + r.last
	default:
		last = len(args) + r.last
	}
	return first, min(last, len(args)-1)
}

func (r *keyRange) afterKeyword(args [][]byte) int {
	at, step := r.start, 1
	if at < 0 {
		at, step = len(args)+at, -1
	}
	for ; at > 0 && at < len(args); at += step {
		if resp.Is(args[at], r.keyword) {
			return at + 1
		}
	}
	return 0
}
