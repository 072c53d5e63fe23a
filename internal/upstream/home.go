package upstream

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
)

// homeNode is the node that answers handshakes and commands with no key.
type homeNode struct {
	node  string
	left  context.Context // ends when another takes its place
	leave context.CancelFunc
}

func (r *Redis) home() *homeNode {
	if r.cluster == nil {
		return onlyHome
	}
	return r.cluster.home.current.Load()
}

var onlyHome = &homeNode{left: context.Background()}

// homeFinder keeps a Cluster's home at the first primary that answers, so that one frozen node does not stop every new client.
type homeFinder struct {
	cluster *cluster
	current atomic.Pointer[homeNode]
	finding singleflight.Group
	probe   *Conn // to the home; only a search uses it
}

// homeInterval is how often the home is checked.
const homeInterval = 250 * time.Millisecond

func (h *homeFinder) follow() {
	for {
		select {
		case <-time.After(homeInterval):
			h.find()
		case <-h.cluster.redis.ctx.Done():
			return
		}
	}
}

// find checks the primaries now, and returns the home.
func (h *homeFinder) find() string {
	_ = h.search()
	return h.current.Load().node
}

// search fails if no primary answers.
func (h *homeFinder) search() error {
	_, err, _ := h.finding.Do("", func() (_ any, err error) {
		primaries := h.cluster.slots.Load().primaries
		for _, node := range primaries {
			conn := h.probe
			if conn == nil || conn.Dead() || conn.node != node {
				conn = h.cluster.redis.openProbe(node, discoveryTimeout)
			}
			if _, err = conn.Do(pingCommand); err == nil || errors.Is(err, ErrLogin) {
				if h.probe != nil && h.probe != conn {
					h.probe.Close()
				}
				h.probe = conn
				h.move(node)
				return nil, nil
			}
		}
		if !slices.Contains(primaries, h.current.Load().node) {
			h.move(primaries[0])
		}
		return nil, err
	})
	return err
}

func (h *homeFinder) move(node string) {
	old := h.current.Load()
	if old != nil && old.node == node {
		return
	}
	next := &homeNode{node: node}
	next.left, next.leave = context.WithCancel(context.Background())
	if h.current.Store(next); old != nil {
		old.leave()
	}
}
