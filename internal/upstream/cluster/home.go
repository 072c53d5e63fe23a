package cluster

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

type homeNode struct {
	upstream.Home
	leave context.CancelFunc
}

// homeFinder chooses the home, which is the node that takes handshakes and commands with no key.
// It is the first primary that answers, so that one frozen node does not stop every new client.
type homeFinder struct {
	discovery *discovery
	current   atomic.Pointer[homeNode]
	finding   singleflight.Group
	probe     *upstream.Conn // a connection to the home, which only search uses
}

// homeInterval is how often the home is checked.
const homeInterval = 250 * time.Millisecond

func (h *homeFinder) follow() {
	for wake.Sleep(h.discovery.ctx, homeInterval) {
		_ = h.search()
	}
}

// search moves the home to the first primary that answers a PING. It fails if none does.
func (h *homeFinder) search() error {
	_, err, _ := h.finding.Do("", func() (_ any, err error) {
		primaries := h.discovery.slots.Load().primaries
		for _, node := range primaries {
			conn := h.probe
			if conn == nil || conn.Dead() || conn.Node() != node {
				r := h.discovery.redis
				conn = r.OpenProbe(node, r.OwnIdentity(0, 2), discoveryTimeout)
			}
			if _, err = conn.Do(resp.Ping); err == nil || errors.Is(err, upstream.ErrLogin) {
				if h.probe != nil && h.probe != conn {
					h.probe.Close()
				}
				h.probe = conn
				h.move(node)
				return nil, nil
			}
		}
		if !slices.Contains(primaries, h.current.Load().Node) {
			h.move(primaries[0])
		}
		return nil, err
	})
	return err
}

func (h *homeFinder) move(node string) {
	old := h.current.Load()
	if old != nil && old.Node == node {
		return
	}
	next := &homeNode{Home: upstream.Home{Node: node}}
	next.Left, next.leave = context.WithCancel(context.Background())
	if h.current.Store(next); old != nil {
		old.leave()
	}
}
