package readthrough

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

// Store keeps one rule's entries, negative entries and leases. A method that takes several
// keys sends them together, and returns one result for each. Each key's step is atomic.
type Store interface {
	// Node names the server that has key. It does not block.
	Node(key []byte) string
	// Acquire asks for leases on absent keys or, with refreshBelow, on entries that have less than that to live.
	Acquire(ctx context.Context, refreshBelow time.Duration, leases ...Lease) []Finding
	// Peek finds Leased, or else a zero Finding. It costs far less than Acquire.
	Peek(ctx context.Context, keys ...[]byte) []Finding
	// Negatives reports which keys have a negative entry. It costs less still.
	Negatives(ctx context.Context, keys ...[]byte) []bool
	// Fill stores values whose leases have lasted, and ends those leases.
	Fill(ctx context.Context, fills ...Fill) []Filled
	// Renew sets the life of those leases that are still held. A life of 0 releases them.
	Renew(ctx context.Context, life time.Duration, leases ...Lease)
	// Drop deletes keys with their leases and negative entries.
	Drop(ctx context.Context, keys ...[]byte) error
	// DropNegatives deletes the keys' negative entries, and reports which keys are leased instead.
	DropNegatives(ctx context.Context, keys ...[]byte) (leased []bool, err error)
	// Stage writes a value under a scratch key beside key, and returns that key's name even if it fails.
	Stage(ctx context.Context, key []byte, token string, value backend.Value) (scratch string, err error)
	// Discard deletes a scratch key.
	Discard(ctx context.Context, scratch string)
}

// Lease is the right to store one key's value. Any write to the key ends it.
type Lease struct {
	Key   []byte
	Token string
}

// State is what Acquire has found.
type State string

// The states.
const (
	Cached   State = "cached"
	Negative State = "negative"
	Granted  State = "granted"
	Leased   State = "leased"  // to another
	Refused  State = "refused" // the store cannot keep a lease now
)

// Finding is the result of Acquire for one key.
type Finding struct {
	Err      error
	State    State
	Text     string        // Cached: a string's value. Granted: the entry's fingerprint. Leased: the holder's token. Refused: the reason
	Life     time.Duration // the remaining life of the entry, the negative entry or another's lease
	Deadline int64         // of the entry, in Unix milliseconds
}

// Fill is a loaded value, or the news that its row is missing.
type Fill struct {
	Lease
	Fingerprint string // as granted; the fill is void if the entry has changed since
	Missing     bool
	Value       []byte
	Fields      []backend.Field
	Members     []backend.Member
	Scratch     string        // holds the value instead, if it has been staged
	Life        time.Duration // 0 keeps no negative entry
}

// Filled is the result of Fill for one key.
type Filled struct {
	Err      error
	Voided   bool
	Deadline int64
}
