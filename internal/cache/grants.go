package cache

import (
	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// right is something that the proxy would like to send on a client's connection, if its user may.
type right int

const (
	mayVoid right = iota
	mayGuard
	mayCompare
	mayMarkWritten
	mayReadDeadline
	mayReadLife
	maySet
	mayPSETEX
	mayPEXPIRE
	mayPEXPIREAT
	rights
)

// allows reports whether who has a right to the rule's keys, by Redis's recent answer. Without one, it
// asks about the client's own command, if there is one, and about the commands that examples returns.
func (r *rule) allows(who *upstream.Identity, what right, own []byte, examples func() [][]byte) bool {
	return r.set.acl.Recall(who, r.topics[what], func() (plain, extra [][]byte) {
		if own != nil {
			plain = [][]byte{own}
		}
		return plain, examples()
	}) == acl.Allowed
}

// allows is rule.allows for commands that would go with the write.
func (p *plan) allows(r *rule, what right, commands ...[]byte) bool {
	return r.allows(p.identity, what, p.original, func() [][]byte { return commands })
}

// forgetRights is for when Redis has refused what it had allowed.
func (p *plan) forgetRights() {
	for _, t := range p.targets {
		for _, topic := range t.rule.topics {
			p.set.acl.Forget(p.identity, topic)
		}
	}
}
