package recipe

import (
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// Runner sends a request in one of two ways. Directly, as the client, if its
// user may run scripts and touch the proxy's keys. Otherwise on the proxy's own
// credentials, each time Redis has said that the user may run the plain commands.
type Runner struct{ Redis *upstream.Redis }

// wayLife is how long the choice between the two stands. It gives no access.
const wayLife = 5 * time.Second

// way is how one user's requests for one action go.
type way struct {
	direct bool
	until  atomic.Int64 // since started
}

var started = time.Now()

// Direct reports whether the request would go as the client. The way is chosen
// beforehand: after a refusal, the client's later commands have already run.
func (r Runner) Direct(who *upstream.Identity, request Request) bool {
	a := request.Action
	if known, ok := a.ways.Load(who.User); ok {
		w, now := known.(*way), int64(time.Since(started))
		// Of those who find the choice old, one asks again.
		if until := w.until.Load(); now < until || !w.until.CompareAndSwap(until, now+int64(wayLife)) {
			return w.direct
		}
	}
	refusal := r.refusal(who, request.Key, a.inside)
	if refusal == nil {
		refusal = r.Redis.Refusal(who, request.Raw)
	}
	// If Redis cannot be asked, only the direct way is open.
	direct := refusal == nil || resp.IsOwnError(refusal)
	if !direct && r.refusal(who, request.Key, a.plain) != nil {
		a.ways.Delete(who.User) // A key that is closed either way says nothing of the others.
		return false
	}
	w := &way{direct: direct}
	w.until.Store(int64(time.Since(started) + wayLife))
	a.ways.Store(who.User, w)
	return direct
}

func (r Runner) refusal(who *upstream.Identity, key string, commands []string) []byte {
	for _, name := range commands {
		if refusal := r.Redis.Refusal(who, sample(name, key)); refusal != nil {
			return refusal
		}
	}
	return nil
}

// Send answers the client's command with what conclude makes of Redis's reply.
// conclude may block only inside MULTI, where it is not called unless the transaction ran.
func (r Runner) Send(c feature.Client, request Request, conclude func(reply []byte) []byte) {
	who, inMulti := c.Identity(), InMulti(c)
	switch direct := r.Direct(who, request); {
	case direct && inMulti:
		c.Queue(feature.Step{Raw: request.Raw, After: func(reply []byte, _ [][]byte) []byte {
			if reply == nil {
				return nil
			}
			return conclude(request.Action.received(who, reply))
		}})
	case direct:
		c.Relay(feature.Request{Raw: request.Raw, Hook: &hook{request.Action, conclude}})
	case inMulti:
		refusal := r.refusal(who, request.Key, request.Action.plain)
		if refusal == nil {
			refusal = errNotInMulti
		}
		c.Reply(refusal)
	default:
		c.Settle()
		c.Reply(conclude(r.onBehalf(c.Identity(), request)))
	}
}

var errNotInMulti = resp.Errorf("inside MULTI this command needs a user who may run its script, on keys under __cp: too")

type hook struct {
	action   *Action
	conclude func(reply []byte) []byte
}

func (h *hook) Replied(call feature.Call, reply []byte) []byte {
	return h.conclude(h.action.received(call.Identity(), reply))
}

// Ask returns Redis's reply while the client's later commands wait. It is not for use inside MULTI.
func (r Runner) Ask(c feature.Client, request Request) []byte {
	return r.run(c.Identity(), request, func() []byte { return c.Do(request.Raw)[0] }, func() { _ = c.Settle() })
}

// Apart is Ask outside the order of any client's commands. Any goroutine may call it.
func (r Runner) Apart(identity *upstream.Identity, request Request) []byte {
	return r.run(identity, request, func() []byte { return r.Redis.Do(*identity, request.Raw)[0] }, func() {})
}

func (r Runner) run(identity *upstream.Identity, request Request, direct func() []byte, settle func()) []byte {
	if r.Direct(identity, request) {
		// A refusal has changed nothing, and nothing has been sent behind it.
		if reply := request.Action.received(identity, direct()); !resp.IsRefusal(reply) {
			return reply
		}
	}
	settle()
	return r.onBehalf(identity, request)
}

func (r Runner) onBehalf(identity *upstream.Identity, request Request) []byte {
	if refusal := r.refusal(identity, request.Key, request.Action.plain); refusal != nil {
		return refusal
	}
	reply := tidy(r.Redis.Do(r.Redis.OwnIdentity(identity.DB, identity.Protocol), request.Raw)[0])
	if resp.IsRefusal(reply) {
		return resp.Errorf("Redis refused the proxy's own command: %s", resp.Text(reply))
	}
	return reply
}

// received looks at the reply to a direct request. After a refusal, the way is chosen afresh.
func (a *Action) received(who *upstream.Identity, reply []byte) []byte {
	if !resp.IsError(reply) {
		return reply
	}
	if reply = tidy(reply); resp.IsRefusal(reply) {
		a.ways.Delete(who.User)
	}
	return reply
}

// How Redis 7.0, and later versions, start a refusal inside a script.
var scriptRefusals = []string{"ERR The user executing the script", "ERR ACL failure in script"}

var scriptPlace = regexp.MustCompile(` script: ([0-9a-f]{40}, )?on @user_script:\d+\.$`)

// tidy makes a script's error read like a command's.
func tidy(reply []byte) []byte {
	if !resp.IsError(reply) {
		return reply
	}
	text := scriptPlace.ReplaceAll(resp.Text(reply), nil)
	if slices.ContainsFunc(scriptRefusals, func(start string) bool { return resp.HasCode(reply, start) }) {
		return redcon.AppendError(nil, "NOPERM"+string(text[len("ERR"):]))
	}
	return redcon.AppendError(nil, string(text))
}
