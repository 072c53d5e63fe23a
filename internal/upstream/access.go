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

// accessChecks asks what users may do. CLIENT PAUSE WRITE stalls a write even when it is only
// being queued, so these questions have connections apart from those that admit new clients.
type accessChecks struct {
	*Handshakes
	noDryRun atomic.Bool
}

// CheckACL asks whether Redis's access rules allow a command to a user in its database, without running it.
// If they do not, the error is Redis's own resp.ErrorReply. Any other means that Redis could not be asked.
func (r *Redis) CheckACL(who *Identity, command []byte) error {
	if refusal, ok := r.access.dryRun(who, command); ok {
		if refusal != nil {
			return resp.Err(refusal)
		}
		// DRYRUN goes by the user's name. Only a live connection shows that the login has not been revoked.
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
		// A user who may not SELECT can be in a database by logging in there.
		refusal, err = r.access.queueAndDiscard(command, r.OwnIdentity(who.DB, 2), Identity{Login: who.Login, Protocol: 2})
	}
	return cmp.Or(err, resp.Err(refusal))
}

// queueAndDiscard asks by MULTI, on a connection that has taken each of the identities in turn.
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
		// Redis counts the arguments before it looks at access.
		if resp.IsRefusal(replies[0]) || resp.HasCode(replies[0], "ERR wrong number") {
			refusal = replies[0]
		}
		c.unusable = c.unusable || c.noReset && resp.FirstError(replies[1:]) != nil
		return err
	})
	return refusal, err
}

// dryRun asks by ACL DRYRUN, which also works for users who may not use MULTI, if the proxy's own user may use it.
// Valkey judges in the database of the connection that asks.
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
