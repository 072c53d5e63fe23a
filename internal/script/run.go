package script

import (
	"cmp"
	"context"
	"errors"
	"regexp"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// Runner sends a request in one of two ways. If the client's user may run the script and touch the proxy's keys, the request goes
// directly, as the client. Otherwise it goes on the proxy's own credentials, and each time Redis is first asked whether the user may run
// the action's plain commands.
type Runner struct {
	redis *upstream.Redis
	acl   *acl.Checker
}

// NewRunner returns a Runner. Those of one Env are interchangeable.
func NewRunner(env feature.Env) *Runner {
	r := &Runner{env.Redis, env.ACL}
	env.Redis.SetTryAgainHandler(r.onTryAgain)
	return r
}

// Direct reports whether the request would go as the client. That is decided before it is sent, because by the time of a refusal the
// client's later commands have run. If Redis cannot be asked about the user, the request goes as the client.
func (r *Runner) Direct(who *upstream.Identity, request Request) bool {
	return acl.Denied != r.acl.Recall(who, request.Action.name, func() (plain, extra [][]byte) {
		return request.examples(request.Action.plain), append(request.examples(request.Action.calls), request.Raw)
	})
}

// Send answers the client's command with what conclude makes of Redis's reply.
// conclude may block only inside MULTI, where it is not called unless the transaction ran.
func (r *Runner) Send(c feature.Client, request Request, conclude func(reply []byte) []byte) {
	who, inMulti := c.Identity(), InMulti(c)
	switch direct := r.Direct(who, request); {
	case direct:
		c.Send(feature.Request{Raw: request.Raw, Hook: feature.Rewrite(func(reply []byte) []byte {
			return conclude(r.received(who, request.Action, reply))
		})})
	case inMulti:
		c.Reply(resp.Error(cmp.Or(r.checkPlain(who, request), errNotInMulti)))
	default:
		c.Reply(conclude(r.onBehalf(who, request, c.Drain)))
	}
}

var errNotInMulti = errors.New("inside MULTI this command needs a user who may run its script, on keys under __cp: too")

// Ask returns Redis's reply while the client's later commands wait. It is not for use inside MULTI.
func (r *Runner) Ask(c feature.Client, request Request) []byte {
	return r.run(c.Identity(), request, func() []byte { return c.Do(request.Raw)[0] }, c.Drain)
}

// AskAs is Ask outside the order of any client's commands. Any goroutine may call it.
func (r *Runner) AskAs(who *upstream.Identity, request Request) []byte {
	return r.run(who, request, func() []byte { return r.redis.Do(*who, request.Raw)[0] }, func() error { return nil })
}

// Own runs commands that are the proxy's own work, once each. It returns their replies, and the first error among them.
func (r *Runner) Own(ctx context.Context, db int, commands ...[]byte) ([][]byte, error) {
	if len(commands) == 0 {
		return nil, nil
	}
	replies, err := wake.Await(ctx, func() [][]byte { return r.redis.Do(r.redis.OwnIdentity(db, 2), commands...) })
	return replies, cmp.Or(err, resp.Err(tidy(resp.FirstError(replies))))
}

func (r *Runner) run(who *upstream.Identity, request Request, direct func() []byte, drain func() error) []byte {
	if r.Direct(who, request) {
		// A refused script has changed nothing, and nothing has been sent behind it, so it can be sent again on the proxy's credentials.
		if reply := r.received(who, request.Action, direct()); !resp.IsRefusal(reply) {
			return reply
		}
	}
	return r.onBehalf(who, request, drain)
}

func (r *Runner) checkPlain(who *upstream.Identity, request Request) error {
	return r.acl.Check(who, request.examples(request.Action.plain)...)
}

// onBehalf runs the request on the proxy's credentials. That takes another connection, so drain must first confirm that the client's
// earlier commands have run.
func (r *Runner) onBehalf(who *upstream.Identity, request Request, drain func() error) []byte {
	if err := drain(); err != nil {
		return resp.Error(err)
	}
	if err := r.checkPlain(who, request); err != nil {
		return resp.Error(err)
	}
	reply := tidy(r.redis.Do(r.redis.OwnIdentity(who.DB, who.Protocol), request.Raw)[0])
	if resp.IsRefusal(reply) {
		return resp.Errorf("Redis refused the proxy's own command: %s", resp.Text(reply))
	}
	return reply
}

// received tidies the reply to a direct request. After a refusal it forgets the user's rights, so that the next request asks again.
func (r *Runner) received(who *upstream.Identity, action *Action, reply []byte) []byte {
	if reply = tidy(reply); resp.IsRefusal(reply) {
		r.acl.Forget(who, action.name)
	}
	return reply
}

var scriptPlace = regexp.MustCompile(` script: ([0-9a-f]{40}, )?on @user_script:\d+\.$`)

// tidy makes a script's error read like a command's.
func tidy(reply []byte) []byte {
	if !resp.IsError(reply) {
		return reply
	}
	text := scriptPlace.ReplaceAll(resp.Text(reply), nil)
	if acl.RefusedInScript(reply) {
		return redcon.AppendError(nil, "NOPERM"+string(text[len("ERR"):]))
	}
	return redcon.AppendError(nil, string(text))
}
