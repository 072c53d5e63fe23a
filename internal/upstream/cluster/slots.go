package cluster

import (
	"cmp"
	"net"
	"slices"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
)

// slotMap says which node holds each slot. It never changes.
type slotMap struct {
	primaries  []string // in the order of their first slots, which a failover keeps
	firstSlots []int    // the lowest slot of each primary
	replicas   []string
	owner      [command.Slots]uint16 // index in primaries
	ranges     []redis.ClusterSlot   // the same, for go-redis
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

// completeAddress turns an address that a node has announced into one that can be dialed. A missing host means the host of
// speaker, the node that announced it.
func completeAddress(announced, speaker string) string {
	colon := strings.LastIndexByte(announced, ':')
	host := strings.Trim(announced[:max(colon, 0)], "[]")
	if host == "" || host == "?" {
		host, _, _ = net.SplitHostPort(speaker)
	}
	return net.JoinHostPort(host, announced[colon+1:])
}

func (m *slotMap) primaryOf(slot int) string { return m.primaries[m.owner[slot]] }
