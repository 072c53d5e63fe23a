package upstream

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// Topology says which servers make up Redis, and how commands reach them. Single implements it for one server, and the packages
// sentinel and cluster have the other implementations. Any goroutine may use it.
//
// A node is a server's address. Outside a Cluster, the node "" stands for whichever server is the primary.
type Topology interface {
	// Follow keeps up with failovers until ctx ends. It calls found once, as soon as connections may be opened.
	Follow(ctx context.Context, found func())
	// Suspect reports a sign that the primaries may have changed: a connection of identity has failed or, with readOnly, its
	// server has answered READONLY. It must not block.
	Suspect(identity Identity, readOnly bool)
	// Address says where to dial for a node.
	Address(ctx context.Context, node string) (network, address string, err error)

	// Clustered reports whether keys lie on several nodes.
	Clustered() bool
	// Primaries names the nodes that hold keys. The caller must not change the result.
	Primaries() []string
	// PrimaryOf names the node that holds key.
	PrimaryOf(key []byte) string
	// SlotTags returns, for each primary, a hash tag that puts a key on that primary. Outside a Cluster the tag is empty.
	SlotTags() []string
	// Home returns the node that answers handshakes and commands with no key. With check, it first sees whether that node still answers.
	Home(check bool) *Home
	// Redirection reports whether node's reply says that a command was not run because of where its keys are.
	// If the reply is an ASK that names a node of the Cluster, importer is that node. It may block.
	Redirection(node string, reply []byte) (importer string, redirected bool)

	// Shared returns a shared route. Callers with the same clientID use the same connections.
	Shared(identity Identity, clientID int) Shared
	// Private returns a private route.
	Private(identity Identity, labels Labels, owner Owner) Private
	// NewClient returns a go-redis client for Redis.Own.
	NewClient(db int) redis.UniversalClient
	// Ping checks that some primary answers. With ownWork, the primary must also accept the proxy's own credentials.
	Ping(ctx context.Context, ownWork bool) error
}

// Home is the node that answers handshakes and commands with no key.
type Home struct {
	Node string
	Left context.Context // ends when another node takes its place
}
