// Package backend is the contract between the proxy and what stands behind it: a [Loader] of the program that
// embeds the proxy, or a database's [Driver] and [Feed]. The drivers are in its subpackages, and it imports none.
package backend

import (
	"context"
	"errors"

	"github.com/cacheproxy/cacheproxy/policy"
)

// ErrNotFound says that a key has no value at its source. Unlike any other error, it is cached.
var ErrNotFound = errors.New("not found")

// A Loader fetches the value of a key that is not cached. A program that embeds the proxy gives one, in
// proxy.Options.Loaders, for each source that is marked custom: true. The rules of such a source have no query.
// The cacheproxy program has no loaders and refuses such a file, so the embedding program calls proxy.Check itself.
//
// The source's max_concurrent, timeout and circuit breaker apply. An error or a panic counts towards opening the
// breaker, once for each key, unless it is wrapped by [Reject]. Clients see an error's text, so keep secrets out of it.
type Loader interface {
	// Load returns the value, or [ErrNotFound] (perhaps wrapped) if there is none. It is called from many goroutines
	// at once, and should return soon after ctx ends: until it does, it counts against max_concurrent.
	Load(ctx context.Context, req Request) (Value, error)
}

// LoaderFunc makes a function a [Loader].
type LoaderFunc func(ctx context.Context, req Request) (Value, error)

// Load calls f.
func (f LoaderFunc) Load(ctx context.Context, req Request) (Value, error) { return f(ctx, req) }

// Request is the key to load.
type Request struct {
	Key  string       // whole, with the rule's prefix
	Args []policy.Arg // what the key holds for each of the rule's params, in their order
}

// Arg returns the parameter of that name, or the zero Arg if the rule has none.
func (r Request) Arg(name string) policy.Arg {
	for _, arg := range r.Args {
		if arg.Name == name {
			return arg
		}
	}
	return policy.Arg{}
}

// Value is what is cached under a key. Set Fields for a rule with as: hash, Members for as: zset, and otherwise Bytes.
// The Loader must not change it afterwards.
type Value struct {
	Bytes   []byte   // a string; empty is a value like any other
	Fields  []Field  // as: hash
	Members []Member // as: zset
}

// Field is one field of a hash.
type Field struct {
	Name  string
	Value []byte
}

// Member is one member of a sorted set.
type Member struct {
	Name  string
	Score float64
}
