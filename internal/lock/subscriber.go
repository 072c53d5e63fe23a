package lock

import (
	"strconv"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// subscriber keeps one connection subscribed to the channels on which releases are announced.
type subscriber struct {
	queues *queues

	start   sync.Once
	changed chan struct{} // signals that pending is not empty

	mu      sync.Mutex
	pending map[string]bool // channels to subscribe to (true) or to leave
}

// set asks for a channel to be subscribed to, or left. It does not block.
func (s *subscriber) set(channel string, wanted bool) {
	s.start.Do(func() { s.queues.tasks.Go(s.run) })
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pending[channel] = wanted
	wake.Signal(s.changed)
}

// run ignores errors, because go-redis remembers the channels and subscribes again when it reconnects.
func (s *subscriber) run() {
	ctx := s.queues.tasks.Context()
	conn := s.queues.redis.Own(0).Subscribe(ctx)
	defer conn.Close()
	s.queues.tasks.Go(func() { s.receive(conn) })
	for {
		select {
		case <-s.changed:
		case <-ctx.Done():
			return
		}
		s.mu.Lock()
		pending := s.pending
		s.pending = map[string]bool{}
		s.mu.Unlock()
		for channel, wanted := range pending {
			if wanted {
				_ = conn.Subscribe(ctx, channel)
			} else {
				_ = conn.Unsubscribe(ctx, channel)
			}
		}
	}
}

func (s *subscriber) receive(conn *redis.PubSub) {
	for event := range conn.ChannelWithSubscriptions() {
		switch event := event.(type) {
		case *redis.Message:
			token, _ := strconv.ParseInt(event.Payload, 10, 64)
			s.queues.wake(event.Channel, token)
		case *redis.Subscription:
			s.queues.subscriptionChanged(event.Channel, event.Kind == "subscribe")
		}
	}
}
