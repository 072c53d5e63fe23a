package upstream

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/command"
)

// discoveryTimeout is how long one node gets to describe the Cluster before the next is asked.
const discoveryTimeout = 500 * time.Millisecond

// slotMap says which node holds each slot. It never changes.
type slotMap struct {
	primaries  []string // in the order of their first slots, which a failover keeps
	firstSlots []int
	replicas   []string
	owner      [command.Slots]uint16 // index in primaries
	ranges     []redis.ClusterSlot   // the same, for go-redis
}

// cluster keeps the slot map up to date.
type cluster struct {
	redis *Redis
	seeds []string
	slots atomic.Pointer[slotMap]
	stale chan struct{}
	home  homeFinder
	// members are all the nodes, as of the last vet. Some may hold no slot yet.
	members atomic.Pointer[[]string]
	vetting singleflight.Group

	mu     sync.Mutex
	source *redis.Client // the node that last described the Cluster
}

func (r *Redis) newCluster(seeds []string) *cluster {
	c := &cluster{redis: r, seeds: seeds, stale: make(chan struct{}, 1)}
	c.slots.Store(newSlotMap([]redis.ClusterSlot{{End: command.Slots - 1, Nodes: []redis.ClusterNode{{Addr: seeds[0]}}}}))
	c.members.Store(new([]string))
	c.home.cluster = c
	c.home.move(seeds[0])
	return c
}

func newSlotMap(ranges []redis.ClusterSlot) *slotMap {
	slices.SortFunc(ranges, func(a, b redis.ClusterSlot) int { return cmp.Compare(a.Start, b.Start) })
	m := &slotMap{ranges: ranges}
	for _, span := range ranges {
		at := slices.Index(m.primaries, span.Nodes[0].Addr)
		if at < 0 {
			at = len(m.primaries)
			m.primaries, m.firstSlots = append(m.primaries, span.Nodes[0].Addr), append(m.firstSlots, span.Start)
			for _, replica := range span.Nodes[1:] {
				m.replicas = append(m.replicas, replica.Addr)
			}
		}
		for slot := span.Start; slot <= span.End; slot++ {
			m.owner[slot] = uint16(at)
		}
	}
	slices.Sort(m.replicas)
	return m
}

// anyNodes lists whom to try for something that any node can answer.
func (c *cluster) anyNodes() []string {
	m := c.slots.Load()
	return slices.Concat(m.primaries, m.replicas, c.seeds)
}

func (c *cluster) follow() {
	defer c.close()
	for {
		select {
		case <-c.stale:
		case <-time.After(discoveryInterval):
		case <-c.redis.ctx.Done():
			return
		}
		_ = c.refresh()
		time.Sleep(recheckPause)
	}
}

func (c *cluster) refresh() error {
	return c.ask(func(ctx context.Context, node *redis.Client) error {
		ranges, err := node.ClusterSlots(ctx).Result() //nolint:staticcheck // unlike SHARDS, it names one primary for each slot and leaves out failed replicas
		if err != nil || len(ranges) == 0 {
			return cmp.Or(err, errors.New("no slots are assigned"))
		}
		for _, span := range ranges {
			for i := range span.Nodes {
				span.Nodes[i].Addr = completeAddress(span.Nodes[i].Addr, node.Options().Addr)
			}
		}
		next, old := newSlotMap(ranges), c.slots.Load()
		if next.owner != old.owner || !slices.Equal(next.primaries, old.primaries) || !slices.Equal(next.replicas, old.replicas) {
			c.slots.Store(next)
			c.replaced(old, next)
			for _, own := range c.redis.own.Range {
				own.(*redis.ClusterClient).ReloadState(ctx)
			}
		}
		return nil
	})
}

// replaced follows a change of the slot map.
func (c *cluster) replaced(old, next *slotMap) {
	r := c.redis
	if !slices.Contains(next.primaries, c.home.current.Load().node) {
		c.home.move(next.primaries[0])
	}
	for _, node := range slices.Concat(old.primaries, old.replicas) {
		switch {
		case slices.Contains(next.replicas, node):
		case !slices.Contains(next.primaries, node):
			// It has failed, or has given its slots away and will still answer what it was sent.
			go func() {
				probe := r.openProbe(node, discoveryTimeout)
				defer probe.Close()
				if _, err := probe.Do(pingCommand); err != nil && !errors.Is(err, ErrLogin) {
					r.leave(node)
				}
			}()
		case slices.Contains(old.replicas, node):
			r.checkServer(r.ctx, node)
		}
	}
}

func (c *cluster) dialUnchecked(ctx context.Context, _, node string) (net.Conn, error) {
	return neverFailing(c.redis.dial(ctx, node, nil))
}

// ask puts a question to the node that answered last or, failing that, to each other in turn.
func (c *cluster) ask(question func(context.Context, *redis.Client) error) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	try := func() bool {
		ctx, cancel := context.WithTimeout(c.redis.ctx, min(discoveryTimeout, c.redis.timeout))
		defer cancel()
		if err = question(ctx, c.source); err != nil {
			_ = c.source.Close()
			c.source = nil
		}
		return err == nil
	}
	if c.source != nil && try() {
		return nil
	}
	// Shuffled, so that a fleet does not all turn to one node.
	nodes := c.anyNodes()
	rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	for _, node := range nodes {
		if c.source = redis.NewClient(c.redis.clientOptions(node, c.dialUnchecked)); try() {
			return nil
		}
	}
	return err
}

func (c *cluster) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.source != nil {
		_ = c.source.Close()
	}
}

// isTarget reports, without blocking, whether it is known that a redirection to node may be followed.
func (c *cluster) isTarget(node string, asked bool) bool {
	return slices.Contains(c.slots.Load().primaries, node) || asked && slices.Contains(*c.members.Load(), node)
}

// vet asks whether node belongs to the Cluster. A script can return an error
// that looks like a redirection, and credentials must not follow it elsewhere.
func (c *cluster) vet(node string) bool {
	belongs, _, _ := c.vetting.Do(node, func() (any, error) {
		_ = c.refresh()
		if slices.Contains(c.anyNodes(), node) {
			return true, nil
		}
		_ = c.ask(func(ctx context.Context, source *redis.Client) error {
			shards, err := source.ClusterShards(ctx).Result()
			var members []string
			for _, shard := range shards {
				for _, member := range shard.Nodes {
					for _, port := range []int64{member.Port, member.TLSPort} {
						members = append(members, completeAddress(member.Endpoint+":"+strconv.FormatInt(port, 10), source.Options().Addr))
					}
				}
			}
			c.members.Store(&members)
			return err
		})
		return slices.Contains(*c.members.Load(), node), nil
	})
	return belongs.(bool)
}

// completeAddress makes an address as a node announces it fit to dial. No host means the host of the node that spoke.
func completeAddress(announced, speaker string) string {
	colon := strings.LastIndexByte(announced, ':')
	host := strings.Trim(announced[:max(colon, 0)], "[]")
	if host == "" || host == "?" {
		host, _, _ = net.SplitHostPort(speaker)
	}
	return net.JoinHostPort(host, announced[colon+1:])
}
