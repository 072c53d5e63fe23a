package cache

import (
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/feature"
)

// negativeRead is a read of one key that is likely to have a negative entry. It implements readthrough.NegativeReader.
type negativeRead struct {
	lookup
	call  feature.Call
	isGet bool
	room  [8]byte // for a reply as short as nil
}

func (r *rule) checkNegative(call feature.Call, key, reply []byte, isGet bool) {
	n := &negativeRead{lookup: lookup{rule: r, key: key, request: call.Note(), absent: true}, call: call, isGet: isGet}
	n.reply = append(n.room[:0], reply...)
	r.through.CheckNegative(key, call.Peer().ID, n)
}

func (n *negativeRead) Checked(negative bool) {
	switch value := n.rule.NegativeValue; {
	case !negative:
		n.rule.set.finishOne(n.call, &n.lookup)
	case n.isGet && value != nil:
		n.call.Finish(redcon.AppendBulkString(nil, *value))
	default:
		n.call.Finish(n.reply)
	}
}
