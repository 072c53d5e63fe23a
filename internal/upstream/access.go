package upstream

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// accessChecks asks Redis what a user may do. CLIENT PAUSE WRITE stalls a write even when MULTI only queues it, so these
// questions use other connections than those that admit new clients.
type accessChecks struct {
	*Handshakes
	noDryRun atomic.Bool // the proxy's user may not run ACL DRYRUN, or the server lacks it
}

// CheckACL asks whether Redis's access rules let a user run a command in its database, without running the command. A refusal
// is a resp.ErrorReply with Redis's own words. Any other error means that Redis could not be asked.
func (r *Redis) CheckACL(who *Identity, command []byte) error {
	if refusal, ok := r.access.dryRun(who, command); ok {
		if refusal != nil {
			return resp.Err(refusal)
		}
		// DRYRUN checks the user's name and not the password. A HELLO on a connection with that login shows that it still
		// works.
		route := r.Shared(Identity{Login: who.Login, Protocol: 2}, 0)
		defer route.Release()
		replies, err := roundTrip(route, [][]byte{helloCommand})
		if err == nil && resp.IsRefusal(replies[0]) {
			return resp.Err(replies[0])
		}
		return err
	}
	refusal, err := r.access.queueAndDiscard(command, Identity{Login: who.Login, DB: who.DB, Protocol: 2})
	if errors.Is(err, ErrLogin) && who.Given && !r.Handshakes.MaySelect(*who) {
		// A user who may not SELECT can still be in that database, by logging in on a connection that has selected it.
		refusal, err = r.access.queueAndDiscard(command, r.OwnIdentity(who.DB, 2), Identity{Login: who.Login, Protocol: 2})
	}
	return cmp.Or(err, resp.Err(refusal))
}

// queueAndDiscard checks access by sending MULTI, the command and DISCARD, on a connection that has taken each of the
// identities in turn. Redis checks a command's access when it queues it.
func (h *accessChecks) queueAndDiscard(command []byte, identities ...Identity) (refusal []byte, err error) {
	var g greeting
	for _, identity := range identities {
		steps, err := identity.greeting(Labels{})
		if err != nil {
			return nil, err
		}
		g = slices.Concat(g, steps)
	}
	err = h.use(identities[len(identities)-1].Given, func(c *handshakeConn) error {
		// The command follows only once MULTI is accepted. Otherwise it would run.
		reply, err := c.begin(g, resp.Multi, func([][]byte) [][]byte { return nil })
		if err == nil && resp.IsError(reply) {
			err = errors.New("cannot check the client's access: allow MULTI to its user, or ACL DRYRUN to the proxy's")
		}
		if err != nil {
			c.unusable = c.unusable || c.noReset
			return err
		}
		replies, err := c.Do(slices.Concat([][]byte{command, resp.Discard}, c.undo(g.commands()))...)
		// Redis checks the number of arguments before access, so that error leaves the question open and counts as a refusal.
		if resp.IsRefusal(replies[0]) || resp.HasCode(replies[0], "ERR wrong number") {
			refusal = replies[0]
		}
		c.unusable = c.unusable || c.noReset && resp.FirstError(replies[1:]) != nil
		return err
	})
	return refusal, err
}

// dryRun checks access by ACL DRYRUN, which also works for users who may not use MULTI. ok is false if that gave no answer. It
// asks in the user's database, because Valkey's rules can depend on the database of the asking connection.
func (h *accessChecks) dryRun(who *Identity, command []byte) (refusal []byte, ok bool) {
	if h.noDryRun.Load() {
		return nil, false
	}
	user := "default"
	if who.Given {
		user = who.User
	}
	args, _ := resp.Args(command, nil)
	verdict, err := h.redis.Own(who.DB).Do(context.Background(), Args([]string{"ACL", "DRYRUN", user}, args)...).Text()
	switch {
	case err != nil:
		if redis.HasErrorPrefix(err, "NOPERM") || redis.HasErrorPrefix(err, "NOAUTH") || redis.HasErrorPrefix(err, "unknown") {
			h.noDryRun.Store(true)
		}
		return nil, false
	case verdict == "OK":
		return nil, true
	}
	return redcon.AppendError(nil, "NOPERM "+verdict), true
}
