package proxy

import (
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// replace sends raw, so that Redis checks the client's access, and has change make the reply.
func (c *client) replace(raw []byte, change replacer) {
	if c.tx != nil {
		c.Queue(feature.Step{Raw: raw, After: func(reply []byte, _ [][]byte) []byte { return change.Replied(nil, reply) }})
	} else {
		c.Relay(feature.Request{Raw: raw, Hook: change})
	}
}

type replacer func(reply []byte) []byte

func (change replacer) Replied(_ feature.Call, reply []byte) []byte {
	if reply == nil || resp.IsError(reply) {
		return reply
	}
	return change(reply)
}
