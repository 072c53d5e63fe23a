package local

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// replyCopy is one reply, to one identity. It never changes once it is stored.
type replyCopy struct {
	identity    *upstream.Identity
	data        []byte // the question, then the reply
	questionEnd uint32
	ofValue     bool // the question is a key, and the reply its value in any MGET
	negative    bool
	drops       uint32 // of its stripe, when it was asked for
	flushes     uint64
	expires     time.Duration // since epoch
}

// question returns what tells a key's copies apart. A request has the key in it.
func question(key, request []byte) (_ []byte, ofValue bool) {
	if request == nil {
		return key, true
	}
	return request, false
}

func (r *replyCopy) answers(identity *upstream.Identity, question []byte, ofValue bool) bool {
	return r.ofValue == ofValue && bytes.Equal(r.data[:r.questionEnd], question) && (r.identity == identity || *r.identity == *identity)
}

// with returns r with its reply. A hit on a large set of keys is paid for in
// cache misses, so a small copy's bytes lie right behind its fields.
func (r *replyCopy) with(reply []byte) *replyCopy {
	var whole *replyCopy
	var room []byte
	switch size := len(r.data) + len(reply); {
	case size <= 64:
		b := new(inline[[64]byte])
		whole, room = &b.replyCopy, b.room[:0]
	case size <= 192:
		b := new(inline[[192]byte])
		whole, room = &b.replyCopy, b.room[:0]
	default:
		whole, room = new(replyCopy), make([]byte, 0, size)
	}
	*whole = *r
	whole.data = append(append(room, r.data...), reply...)
	return whole
}

type inline[Room [64]byte | [192]byte] struct {
	replyCopy
	room Room
}
