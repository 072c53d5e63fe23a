// Package cluster makes a Redis Cluster look like one server. It keeps the slot map, sends each
// command to the node that holds its keys, and follows redirections. router.go is the place to start.
package cluster

import (
	"cmp"
	"context"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// discoveryTimeout is how long one node gets to answer before the next is asked.
const discoveryTimeout = 500 * time.Millisecond

// Cluster is the upstream.Topology of a Redis Cluster.
type Cluster struct {
	*discovery
	maxTransaction int // bytes
}

// New returns the Cluster that seeds belong to. A transaction is kept until EXEC, and may take maxTransaction bytes.
func New(r *upstream.Redis, seeds []string, maxTransaction int) *Cluster {
	return &Cluster{newDiscovery(r, seeds), maxTransaction}
}

// Follow implements upstream.Topology.
func (c *Cluster) Follow(ctx context.Context, found func()) {
	context.AfterFunc(ctx, c.cancel)
	_ = c.refresh()
	_ = c.home.search()
	found()
	var home sync.WaitGroup
	home.Go(c.home.follow)
	c.follow()
	home.Wait()
}

// Suspect implements upstream.Topology.
func (c *Cluster) Suspect(_ upstream.Identity, readOnly bool) {
	if !readOnly {
		wake.Signal(c.stale)
	}
}

// Address implements upstream.Topology.
func (c *Cluster) Address(_ context.Context, node string) (network, address string, err error) {
	return "tcp", cmp.Or(node, c.Home(false).Node), nil
}

// Clustered implements upstream.Topology.
func (*Cluster) Clustered() bool { return true }

// Primaries implements upstream.Topology.
func (c *Cluster) Primaries() []string { return c.slots.Load().primaries }

// PrimaryOf implements upstream.Topology.
func (c *Cluster) PrimaryOf(key []byte) string { return c.slots.Load().primaryOf(command.Slot(key)) }

// SlotTags implements upstream.Topology.
func (c *Cluster) SlotTags() (tags []string) {
	for _, slot := range c.slots.Load().firstSlots {
		tags = append(tags, command.SlotTag(slot))
	}
	return tags
}

// Home implements upstream.Topology.
func (c *Cluster) Home(check bool) *upstream.Home {
	if check {
		_ = c.home.search()
	}
	return &c.home.current.Load().Home
}

// Redirection implements upstream.Topology.
func (c *Cluster) Redirection(node string, reply []byte) (importer string, redirected bool) {
	if !isRedirect(reply) {
		return "", false
	}
	switch words := strings.Fields(string(resp.Text(reply))); {
	case words[0] == "MOVED":
		wake.Signal(c.stale)
	case words[0] == "ASK" && len(words) == 3:
		if target := completeAddress(words[2], node); c.isTarget(target, true) || c.vet(target) {
			importer = target
		}
	}
	return importer, true
}

// Shared implements upstream.Topology.
func (c *Cluster) Shared(identity upstream.Identity, clientID int) upstream.Shared {
	return c.newRouter(func() upstream.Identity { return identity }, func(node string) nodeRoute { return c.redis.SharedTo(node, identity, clientID) })
}

// NewClient implements upstream.Topology.
func (c *Cluster) NewClient(int) redis.UniversalClient {
	r := c.redis
	client := redis.NewClusterClient(&redis.ClusterOptions{
		Addrs: c.seeds,
		ClusterSlots: func(context.Context) ([]redis.ClusterSlot, error) {
			r.AwaitCommands()
			return c.slots.Load().ranges, nil
		},
		NewClient: func(node *redis.Options) *redis.Client {
			options := r.ClientOptions(Announced(node.Addr, c.anyNodes()), r.DialOwn)
			options.MaxRetries = -1
			return redis.NewClient(options)
		},
		// A script on a key and its companion gets TRYAGAIN for as long as their slot is being moved, so the retries last about
		// as long as the timeout.
		MaxRedirects:    int(r.Timeout() / (2 * retryPause)),
		MinRetryBackoff: retryPause,
		MaxRetryBackoff: 2 * retryPause,

		DisableRoutingPolicies:   true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	})
	client.AddHook(deadline(r.Patience()))
	return client
}

// Announced returns the entry of nodes that go-redis calls address. go-redis drops the host from a loopback address.
func Announced(address string, nodes []string) string {
	for _, node := range nodes {
		if strings.HasPrefix(address, ":") && strings.HasSuffix(node, address) {
			return node
		}
	}
	return address
}

// Ping implements upstream.Topology. One primary that answers is enough, since the proxy can still serve its keys.
func (c *Cluster) Ping(context.Context, bool) error {
	if err := c.refresh(); err != nil {
		return err
	}
	return c.home.search()
}

// deadline is a go-redis hook that bounds a command with all its retries.
type deadline time.Duration

func (deadline) DialHook(next redis.DialHook) redis.DialHook { return next }

func (d deadline) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return within(d, next) }

func (d deadline) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return within(d, next)
}

func within[T any](d deadline, next func(context.Context, T) error) func(context.Context, T) error {
	return func(ctx context.Context, work T) error {
		ctx, cancel := context.WithTimeout(ctx, time.Duration(d))
		defer cancel()
		return next(ctx, work)
	}
}
