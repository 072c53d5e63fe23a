package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// discoveryInterval is how often the topology is asked for when nothing suggests a change.
const discoveryInterval = time.Second

// sentinels follows the primary that Sentinel names. Each Sentinel is asked on
// its own, so that a dead one delays nothing, and the latest epoch wins.
type sentinels struct {
	redis  *Redis
	master string
	nudges []chan struct{}

	mu       sync.Mutex
	primary  string
	epoch    int64
	failure  error         // the latest, while no primary is known
	silent   int           // Sentinels whose first question is still open
	answered chan struct{} // closed at the first answer, or when all have failed once
}

func (r *Redis) followSentinels(settings *policy.Sentinel) {
	s := &sentinels{redis: r, master: settings.Master, silent: len(settings.Addrs), answered: make(chan struct{})}
	r.sentinels = s
	for range settings.Addrs {
		s.nudges = append(s.nudges, make(chan struct{}, 1))
	}
	for i, addr := range settings.Addrs {
		options := r.clientOptions(addr, func(ctx context.Context, _, addr string) (net.Conn, error) {
			return neverFailing(r.connect(ctx, "tcp", addr, settings.TLS, nil))
		})
		options.ReadTimeout = r.timeout
		options.CredentialsProviderContext = func(context.Context) (user, password string, _ error) {
			login := r.credentials.Load().sentinel
			return login.User, login.Password, nil
		}
		r.running.Go(func() { s.follow(redis.NewSentinelClient(options), s.nudges[i]) })
	}
}

func (s *sentinels) follow(client *redis.SentinelClient, nudge <-chan struct{}) {
	ctx := s.redis.ctx
	// Closing is what interrupts a question to a silent Sentinel.
	context.AfterFunc(ctx, func() { _ = client.Close() })
	// The Sentinel that leads a failover announces the promotion well before the switch.
	subscription := client.Subscribe(ctx, "+promoted-slave", "+switch-master")
	defer subscription.Close()
	events := subscription.Channel()
	for first := true; ; first = false {
		s.note(s.ask(ctx, client), first)
		select {
		case <-events:
		case <-nudge:
			time.Sleep(recheckPause)
		case <-time.After(discoveryInterval):
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			return
		}
	}
}

func (s *sentinels) ask(ctx context.Context, client *redis.SentinelClient) error {
	// The epoch comes first, so the address is at least as new.
	state, err := client.Master(ctx, s.master).Result()
	if err != nil {
		return err
	}
	epoch, _ := strconv.ParseInt(state["config-epoch"], 10, 64)
	address, err := client.GetMasterAddrByName(ctx, s.master).Result()
	if err != nil || len(address) != 2 {
		return cmp.Or(err, errors.New("its answer is no address"))
	}
	s.consider(net.JoinHostPort(address[0], address[1]), epoch)
	return nil
}

func (s *sentinels) consider(primary string, epoch int64) {
	s.mu.Lock()
	known, knownEpoch := s.primary, s.epoch
	s.mu.Unlock()
	// An older epoch is mostly a Sentinel that lags, but they may also have been set up anew.
	r := s.redis
	if own := r.OwnIdentity(0, 2); known != "" && epoch <= knownEpoch && (primary == known || !r.isPrimary(primary, own) || r.isPrimary(known, own)) {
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
		r.leave("")
	}
}

func (s *sentinels) note(err error, first bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure = err; first && s.silent > 0 {
		if s.silent--; err == nil || s.silent == 0 {
			s.silent = 0
			close(s.answered)
		}
	}
}

func (s *sentinels) askNow() {
	for _, nudge := range s.nudges {
		wake.Signal(nudge)
	}
}

func (s *sentinels) address(ctx context.Context) (string, error) {
	select {
	case <-s.answered:
	case <-ctx.Done():
		return "", ctx.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.primary == "" {
		return "", fmt.Errorf("no Sentinel has named the primary of %s: %w", s.master, s.failure)
	}
	return s.primary, nil
}
