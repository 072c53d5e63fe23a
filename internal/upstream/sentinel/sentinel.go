// Package sentinel follows the primary that Redis Sentinel names.
package sentinel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Topology is upstream.Single with the primary's address taken from Sentinel. Each Sentinel has a goroutine of its own, so a
// dead Sentinel delays nothing. It is asked once a second, and sooner after it announces a failover or a server answers
// READONLY. The answer with the latest epoch wins.
type Topology struct {
	*upstream.Single
	redis    *upstream.Redis
	settings *policy.Sentinel
	stale    []chan struct{} // one for each Sentinel, to have it asked again

	mu       sync.Mutex
	primary  string
	epoch    int64
	failure  error         // the outcome of the latest question, which Address reports while no primary is known
	silent   int           // how many Sentinels have neither answered nor failed their first question
	answered chan struct{} // closed at the first answer, or when all have failed once
}

// New returns the Topology that the Sentinels of settings describe.
func New(r *upstream.Redis, settings *policy.Sentinel) *Topology {
	s := &Topology{Single: upstream.NewSingle(r), redis: r, settings: settings, silent: len(settings.Addrs), answered: make(chan struct{})}
	for range settings.Addrs {
		s.stale = append(s.stale, make(chan struct{}, 1))
	}
	return s
}

// Follow implements upstream.Topology.
func (s *Topology) Follow(ctx context.Context, found func()) {
	var all sync.WaitGroup
	for i, address := range s.settings.Addrs {
		all.Go(func() {
			s.followOne(ctx, redis.NewSentinelClient(s.redis.SentinelOptions(address, s.settings.TLS)), s.stale[i])
		})
	}
	found() // Address waits for an answer.
	all.Wait()
}

func (s *Topology) followOne(ctx context.Context, client *redis.SentinelClient, stale chan struct{}) {
	// Only closing the client interrupts a question to a silent Sentinel.
	context.AfterFunc(ctx, func() { _ = client.Close() })
	// The Sentinel that leads a failover announces the promotion well before the switch.
	subscription := client.Subscribe(ctx, "+promoted-slave", "+switch-master")
	defer subscription.Close()
	events := subscription.Channel()
	go func() {
		for range events { // Closing the subscription closes the channel.
			wake.Signal(stale)
		}
	}()
	s.note(s.ask(ctx, client), true)
	for upstream.AwaitRecheck(ctx, stale) {
		s.note(s.ask(ctx, client), false)
	}
}

func (s *Topology) ask(ctx context.Context, client *redis.SentinelClient) error {
	// The epoch is read first, so that the address is never older than the epoch that it is stored with.
	state, err := client.Master(ctx, s.settings.Master).Result()
	if err != nil {
		return err
	}
	epoch, _ := strconv.ParseInt(state["config-epoch"], 10, 64)
	address, err := client.GetMasterAddrByName(ctx, s.settings.Master).Result()
	if err != nil || len(address) != 2 {
		return cmp.Or(err, errors.New("its answer is no address"))
	}
	s.consider(net.JoinHostPort(address[0], address[1]), epoch)
	return nil
}

// consider takes one Sentinel's answer. If that changes the primary, it closes the connections to the old one.
func (s *Topology) consider(primary string, epoch int64) {
	s.mu.Lock()
	known, knownEpoch := s.primary, s.epoch
	s.mu.Unlock()
	// An epoch that is not newer usually comes from a Sentinel that lags. But Sentinels that were set up anew count from zero
	// again, so such an answer is believed if its server is a primary and the known one is not.
	if own := s.redis.OwnIdentity(0, 2); known != "" && epoch <= knownEpoch && (primary == known || !s.IsPrimary(primary, own) || s.IsPrimary(known, own)) {
		return
	}
	s.mu.Lock()
	current := s.primary == known && s.epoch == knownEpoch || epoch > s.epoch
	left := s.primary
	if current {
		s.primary, s.epoch = primary, epoch
	}
	s.mu.Unlock()
	if current && left != "" && left != primary {
		s.redis.Leave("")
	}
}

// note records how a question to a Sentinel ended. first says whether it was the first question to that Sentinel.
func (s *Topology) note(err error, first bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure = err; first && s.silent > 0 {
		if s.silent--; err == nil || s.silent == 0 {
			s.silent = 0
			close(s.answered)
		}
	}
}

// Suspect implements upstream.Topology.
func (s *Topology) Suspect(_ upstream.Identity, readOnly bool) {
	for i := 0; readOnly && i < len(s.stale); i++ {
		wake.Signal(s.stale[i])
	}
}

// Address implements upstream.Topology.
func (s *Topology) Address(ctx context.Context, node string) (network, address string, err error) {
	if node != "" {
		return "tcp", node, nil
	}
	select {
	case <-s.answered:
	case <-ctx.Done():
		return "", "", ctx.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.primary == "" {
		return "", "", fmt.Errorf("no Sentinel has named the primary of %s: %w", s.settings.Master, s.failure)
	}
	return "tcp", s.primary, nil
}
