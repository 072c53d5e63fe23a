package cluster

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// discovery keeps the slot map up to date.
type discovery struct {
	ctx    context.Context
	cancel context.CancelFunc
	redis  *upstream.Redis
	seeds  []string
	slots  atomic.Pointer[slotMap]
	stale  chan struct{}
	home   homeFinder
	// members are all the nodes that CLUSTER SHARDS last listed. One that is importing its first slot is not yet in the slot map.
	members atomic.Pointer[[]string]
	vetting singleflight.Group

	mu     sync.Mutex
	source *redis.Client // the node that last described the Cluster
}

func newDiscovery(r *upstream.Redis, seeds []string) *discovery {
	d := &discovery{redis: r, seeds: seeds, stale: make(chan struct{}, 1)}
	d.slots.Store(newSlotMap([]redis.ClusterSlot{{End: command.Slots - 1, Nodes: []redis.ClusterNode{{Addr: seeds[0]}}}}))
	d.ctx, d.cancel = context.WithCancel(context.Background())
	d.members.Store(new([]string))
	d.home.discovery = d
	d.home.move(seeds[0])
	return d
}

// anyNodes returns the nodes to try for a question that any node can answer.
func (d *discovery) anyNodes() []string {
	m := d.slots.Load()
	return slices.Concat(m.primaries, m.replicas, d.seeds)
}

// follow reads the slot map once a second, and sooner after a MOVED or a failed connection.
func (d *discovery) follow() {
	defer d.close()
	for upstream.AwaitRecheck(d.ctx, d.stale) {
		_ = d.refresh()
	}
}

func (d *discovery) refresh() error {
	return d.ask(func(ctx context.Context, node *redis.Client) error {
		ranges, err := node.ClusterSlots(ctx).Result() //nolint:staticcheck // unlike SHARDS, it names one primary for each slot and leaves out failed replicas
		if err != nil || len(ranges) == 0 {
			return cmp.Or(err, errors.New("no slots are assigned"))
		}
		for _, span := range ranges {
			for i := range span.Nodes {
				span.Nodes[i].Addr = completeAddress(span.Nodes[i].Addr, node.Options().Addr)
			}
		}
		next, old := newSlotMap(ranges), d.slots.Load()
		if next.owner != old.owner || !slices.Equal(next.primaries, old.primaries) || !slices.Equal(next.replicas, old.replicas) {
			d.slots.Store(next)
			d.redis.Own(0).(*redis.ClusterClient).ReloadState(ctx)
			d.replaced(old, next)
		}
		return nil
	})
}

// replaced acts on a new slot map. It closes the connections to nodes that have failed, and runs the upstream.ServerCheck on
// each promoted replica, which may have lost writes.
func (d *discovery) replaced(old, next *slotMap) {
	r := d.redis
	if !slices.Contains(next.primaries, d.home.current.Load().Node) {
		d.home.move(next.primaries[0])
	}
	for _, node := range slices.Concat(old.primaries, old.replicas) {
		switch {
		case slices.Contains(next.replicas, node):
		case !slices.Contains(next.primaries, node):
			// The node has left the map. If it only gave its slots away it will still answer what it was sent, so its
			// connections are closed only if it does not answer a PING.
			go func() {
				if _, err := r.Probe(node, r.OwnIdentity(0, 2), discoveryTimeout, resp.Ping); err != nil && !errors.Is(err, upstream.ErrLogin) {
					r.Leave(node)
				}
			}()
		case slices.Contains(old.replicas, node):
			r.CheckServer(d.ctx, node)
		}
	}
}

// ask puts a question to the node that answered last or, failing that, to each other in turn.
func (d *discovery) ask(question func(context.Context, *redis.Client) error) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	try := func() bool {
		ctx, cancel := context.WithTimeout(d.ctx, min(discoveryTimeout, d.redis.Timeout()))
		defer cancel()
		if err = question(ctx, d.source); err != nil {
			_ = d.source.Close()
			d.source = nil
		}
		return err == nil
	}
	if d.source != nil && try() {
		return nil
	}
	// The order is random, so that the proxies of a fleet do not all ask the same node.
	nodes := d.anyNodes()
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	for _, node := range nodes {
		if d.source = redis.NewClient(d.redis.ClientOptions(node, d.redis.Dial)); try() {
			return nil
		}
	}
	return err
}

func (d *discovery) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.source != nil {
		_ = d.source.Close()
	}
}

// isTarget reports, without blocking, whether node is already known as a valid target of a redirection. asked is true for an
// ASK, which may name a node that has no slots yet.
func (d *discovery) isTarget(node string, asked bool) bool {
	return slices.Contains(d.slots.Load().primaries, node) || asked && slices.Contains(*d.members.Load(), node)
}

// vet asks the Cluster whether node is one of its members. A script can return an error that looks like a redirection, and
// following that would send credentials to any address that the script chose.
func (d *discovery) vet(node string) bool {
	belongs, _, _ := d.vetting.Do(node, func() (any, error) {
		_ = d.refresh()
		if slices.Contains(d.anyNodes(), node) {
			return true, nil
		}
		_ = d.ask(func(ctx context.Context, source *redis.Client) error {
			shards, err := source.ClusterShards(ctx).Result()
			var members []string
			for _, shard := range shards {
				for _, member := range shard.Nodes {
					for _, port := range []int64{member.Port, member.TLSPort} {
						members = append(members, completeAddress(member.Endpoint+":"+strconv.FormatInt(port, 10), source.Options().Addr))
					}
				}
			}
			d.members.Store(&members)
			return err
		})
		return slices.Contains(*d.members.Load(), node), nil
	})
	return belongs.(bool)
}
