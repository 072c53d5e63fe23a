package testenv

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// SentinelMaster is the name under which the Sentinels of a Topology know their primary.
const SentinelMaster = "main"

const clusterSlots = 16384

// Topology is several Redis servers that work together. The fields say what each was at the start.
type Topology struct {
	Primaries []*Redis
	Replicas  []*Redis // of the primary with the same index
	Sentinels []*Redis

	parts []io.Closer
}

// Close stops every server.
func (t *Topology) Close() error {
	var errs []error
	for _, part := range t.parts {
		errs = append(errs, part.Close())
	}
	return errors.Join(errs...)
}

// Nodes returns the servers that hold data.
func (t *Topology) Nodes() []*Redis { return slices.Concat(t.Primaries, t.Replicas) }

// NeverFailOver keeps a slow or frozen primary from being replaced.
func (t *Topology) NeverFailOver() {
	const milliseconds = "600000"
	for _, node := range t.Nodes() {
		node.Client().ConfigSet(context.Background(), "cluster-node-timeout", milliseconds)
	}
	for _, sentinel := range t.Sentinels {
		sentinel.Client().Do(context.Background(), "SENTINEL", "SET", SentinelMaster, "down-after-milliseconds", milliseconds)
	}
}

// Addrs returns the addresses of servers.
func Addrs(servers []*Redis) (addrs []string) {
	for _, server := range servers {
		addrs = append(addrs, server.Addr)
	}
	return addrs
}

func (t *Topology) add(to *[]*Redis, args ...string) (*Redis, error) {
	server, err := StartRedis(args...)
	if err == nil {
		*to, t.parts = append(*to, server), append(t.parts, server)
	}
	return server, err
}

func build(steps func(*Topology) error) (*Topology, error) {
	t := &Topology{}
	if err := steps(t); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// StartSentinel starts a primary, a replica and three Sentinels, which are ready to fail over.
// With a password, the servers ask for it and the Sentinels for "sentinel-" and it.
func StartSentinel(password string) (*Topology, error) {
	ctx := context.Background()
	return build(func(t *Topology) error {
		auth := []string{"--requirepass", password, "--masterauth", password}
		primary, err := t.add(&t.Primaries, auth...)
		if err != nil {
			return err
		}
		host, port, _ := net.SplitHostPort(primary.Addr)
		if _, err = t.add(&t.Replicas, append(auth, "--replicaof", host, port)...); err != nil {
			return err
		}
		if err = awaitReplicas(t); err != nil {
			return err
		}
		for range 3 {
			args := []string{"--sentinel"}
			if password != "" {
				args = []string{"--requirepass", "sentinel-" + password, "--sentinel"}
			}
			sentinel, err := t.add(&t.Sentinels, args...)
			if err != nil {
				return err
			}
			err = errors.Join(
				sentinel.Client().Do(ctx, "SENTINEL", "MONITOR", SentinelMaster, host, port, 2).Err(),
				sentinel.Client().Do(ctx, "SENTINEL", "SET", SentinelMaster, "auth-pass", password, "down-after-milliseconds", 2000, "failover-timeout", 3000).Err())
			if err != nil {
				return err
			}
		}
		return awaitAll("the Sentinels know the replica and each other", t.Sentinels, func(sentinel *redis.Client) bool {
			return strings.Contains(sentinel.Info(ctx).Val(), "slaves=1,sentinels=3")
		})
	})
}

// StartCluster starts a Cluster of three primaries, each with a replica if withReplicas.
func StartCluster(withReplicas bool) (*Topology, error) {
	const shards = 3
	ctx := context.Background()
	return build(func(t *Topology) error {
		var meet []any
		for i := range shards * 2 {
			if i >= shards && !withReplicas {
				break
			}
			node, bus, err := t.addClusterNode(map[bool]*[]*Redis{true: &t.Primaries, false: &t.Replicas}[i < shards])
			if err != nil {
				return err
			}
			client := node.Client()
			err = client.Do(ctx, "CLUSTER", "SET-CONFIG-EPOCH", i+1).Err()
			if i < shards {
				err = errors.Join(err, client.ClusterAddSlotsRange(ctx, i*clusterSlots/shards, (i+1)*clusterSlots/shards-1).Err())
			}
			if host, port, _ := net.SplitHostPort(node.Addr); i == 0 {
				meet = []any{"CLUSTER", "MEET", host, port, bus}
			} else {
				err = errors.Join(err, client.Do(ctx, meet...).Err())
			}
			if err != nil {
				return err
			}
		}
		for i, replica := range t.Replicas {
			id := t.Primaries[i].ClusterID()
			if err := awaitAll("the replica knows its primary", []*Redis{replica}, func(c *redis.Client) bool { return c.ClusterReplicate(ctx, id).Err() == nil }); err != nil {
				return err
			}
		}
		if err := awaitReplicas(t); err != nil {
			return err
		}
		return awaitAll("the Cluster agrees on its layout", t.Nodes(), func(c *redis.Client) bool {
			// A replica is listed once it has replicated something.
			for _, primary := range t.Primaries {
				primary.Client().FlushAll(ctx)
			}
			listed := 0
			for _, span := range c.ClusterSlots(ctx).Val() { //nolint:staticcheck // the view that the proxy uses
				listed += len(span.Nodes)
			}
			return listed == len(t.Nodes()) && strings.Contains(c.ClusterInfo(ctx).Val(), "cluster_state:ok")
		})
	})
}

func (t *Topology) addClusterNode(to *[]*Redis) (_ *Redis, busPort int, err error) {
	bus, err := ReservePort()
	if err != nil {
		return nil, 0, err
	}
	t.parts = append(t.parts, bus)
	node, err := t.add(to, "--cluster-enabled", "yes", "--cluster-port", strconv.Itoa(bus.Number),
		"--cluster-node-timeout", "2000", "--cluster-require-full-coverage", "no", "--cluster-allow-replica-migration", "no")
	return node, bus.Number, err
}

// ClusterID is the server's name in its Cluster.
func (r *Redis) ClusterID() string {
	id, _ := r.client.Do(context.Background(), "CLUSTER", "MYID").Text()
	return id
}

func awaitReplicas(t *Topology) error {
	return awaitAll("the replicas are in step", t.Replicas, func(replica *redis.Client) bool {
		return strings.Contains(replica.Info(context.Background(), "replication").Val(), "master_link_status:up")
	})
}

func awaitAll(what string, servers []*Redis, done func(*redis.Client) bool) error {
	deadline := time.Now().Add(patience)
	for _, server := range servers {
		for !done(server.Client()) {
			if time.Now().After(deadline) {
				return fmt.Errorf("waiting until %s: %w", what, os.ErrDeadlineExceeded)
			}
			time.Sleep(20 * time.Millisecond)
		}
	}
	return nil
}

// NewSentinel is StartSentinel for a test that will break it.
func NewSentinel(t testing.TB, password string) *Topology {
	t.Helper()
	topology, err := StartSentinel(password)
	must(t, err)
	cleanUp(t, topology.Close)
	return topology
}

// NewCluster is StartCluster, with replicas, for a test that will break it.
func NewCluster(t testing.TB) *Topology {
	t.Helper()
	topology, err := StartCluster(true)
	must(t, err)
	cleanUp(t, topology.Close)
	return topology
}

// MoveSlot moves a Cluster slot and its keys, as redis-cli --cluster reshard does.
func (t *Topology) MoveSlot(slot int, from, to *Redis) error {
	ctx := context.Background()
	host, port, _ := net.SplitHostPort(to.Addr)
	set := func(on *Redis, state string, node *Redis) error {
		return on.client.Do(ctx, "CLUSTER", "SETSLOT", slot, state, node.ClusterID()).Err()
	}
	err := errors.Join(set(to, "IMPORTING", from), set(from, "MIGRATING", to))
	for err == nil {
		var keys []string
		if keys, err = from.client.ClusterGetKeysInSlot(ctx, slot, 1).Result(); len(keys) == 0 {
			break
		}
		err = from.client.Migrate(ctx, host, port, keys[0], 0, patience).Err()
	}
	return errors.Join(err, set(to, "NODE", to), set(from, "NODE", to))
}
