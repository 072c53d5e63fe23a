package upstream

import (
	"bytes"
	"context"
	"net"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

var (
	helloCommand = resp.Command("HELLO", "2")
	onlyPrimary  = []string{""}
	onlyHome     = &Home{Left: context.Background()}
)

// Single is the Topology of one primary, which redis.url leads to.
type Single struct {
	redis    *Redis
	readOnly chan Identity // gets the identity of a connection whose server has answered READONLY
}

// NewSingle returns a Single.
func NewSingle(r *Redis) *Single { return &Single{redis: r, readOnly: make(chan Identity, 1)} }

// Follow implements Topology. After a READONLY reply it dials redis.url again, and closes the old connections if the URL now
// leads to a primary. That is how managed services fail over. A proxy that was put in front of a replica on purpose keeps its
// connections.
func (s *Single) Follow(ctx context.Context, found func()) {
	found()
	for {
		select {
		case identity := <-s.readOnly:
			if s.IsPrimary("", identity) {
				s.redis.Leave("")
			}
			wake.Sleep(ctx, recheckPause)
			// A report from during the pause concerns the connections that were just closed, or else it will be repeated.
			select {
			case <-s.readOnly:
			default:
			}
		case <-ctx.Done():
			return
		}
	}
}

// Suspect implements Topology.
func (s *Single) Suspect(identity Identity, readOnly bool) {
	if readOnly {
		select {
		case s.readOnly <- identity:
		default:
		}
	}
}

// IsPrimary asks a node for its role on a new connection, by HELLO, which every user may send.
func (s *Single) IsPrimary(node string, identity Identity) bool {
	reply, _ := s.redis.Probe(node, identity, s.redis.Timeout(), helloCommand)
	return bytes.Contains(reply, []byte("$4\r\nrole\r\n$6\r\nmaster\r\n"))
}

// Address implements Topology.
func (s *Single) Address(context.Context, string) (network, address string, err error) {
	return s.redis.url.Network, s.redis.url.Addr, nil
}

// Clustered implements Topology.
func (*Single) Clustered() bool { return false }

// Primaries implements Topology.
func (*Single) Primaries() []string { return onlyPrimary }

// PrimaryOf implements Topology.
func (*Single) PrimaryOf([]byte) string { return "" }

// SlotTags implements Topology.
func (*Single) SlotTags() []string { return []string{""} }

// Home implements Topology.
func (*Single) Home(bool) *Home { return onlyHome }

// Redirection implements Topology.
func (*Single) Redirection(string, []byte) (string, bool) { return "", false }

// Shared implements Topology.
func (s *Single) Shared(identity Identity, clientID int) Shared {
	return s.redis.SharedTo("", identity, clientID)
}

// Private implements Topology.
func (s *Single) Private(identity Identity, labels Labels, owner Owner) Private {
	return s.redis.OpenPrivate("", identity, labels, nil, owner)
}

// NewClient implements Topology.
func (s *Single) NewClient(db int) redis.UniversalClient {
	options := s.redis.ClientOptions(s.redis.url.Addr, func(ctx context.Context, _ string) (net.Conn, error) { return s.redis.DialOwn(ctx, "") })
	options.DB = db
	return redis.NewClient(options)
}

// Ping implements Topology.
func (s *Single) Ping(ctx context.Context, ownWork bool) error {
	ctx, cancel := context.WithTimeout(ctx, s.redis.Timeout())
	defer cancel()
	err := s.redis.Own(s.redis.url.DB).Ping(ctx).Err()
	if !ownWork && redis.HasErrorPrefix(err, "NOAUTH") {
		return nil
	}
	return err
}
