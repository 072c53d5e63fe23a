package upstream

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// Topology says which servers make up Redis, and how commands reach them. Single is one, and
// the packages sentinel and cluster have the others. Any goroutine may use it.
//
// A node is a server's address. Outside a Cluster, the one primary is the node "", wherever it is at the time.
type Topology interface {
	// Follow keeps up with failovers until ctx ends. It calls found once it has looked for the first time.
	Follow(ctx context.Context, found func())
	// Suspect hears that a connection has failed or, with readOnly, that its server has refused a write as a replica would. It must not block.
	Suspect(identity Identity, readOnly bool)
	// Address says where to dial for a node.
	Address(ctx context.Context, node string) (network, address string, err error)

	// Clustered reports whether keys lie on several nodes.
	Clustered() bool
	// Primaries names the nodes that hold keys. The caller must not change the result.
	Primaries() []string
	// PrimaryOf names the node that holds key.
	PrimaryOf(key []byte) string
	// SlotTags returns, for each primary, what a key's name must contain to lie there.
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
	// Ping checks that there is a primary that answers. With ownWork it must also accept the proxy's own credentials.
	Ping(ctx context.Context, ownWork bool) error
}

// Home is the node that answers handshakes and commands with no key.
type Home struct {
	Node string
	Left context.Context // ends when another node takes its place
}
