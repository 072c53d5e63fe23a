package lock

import (
	"errors"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// maxMillis, a century, keeps deadlines within a time.Duration and exact in a script.
const maxMillis = 36500 * 24 * 3600 * 1000

var (
	yes, no    = redcon.AppendInt(nil, 1), redcon.AppendInt(nil, 0)
	errNoOwner = errors.New("the owner is empty: give a value that no other holder uses")
)

// operation is one LOCK command that a client has sent.
type operation struct {
	*rule
	lockKey
	identity *upstream.Identity
	gone     <-chan struct{}
	owner    string
	lease    time.Duration
	maxWait  time.Duration
	watched  bool
	pinned   bool
	token    int64 // set when a waiter is granted the lock
}

// newOperation reads a command's arguments. Only one that acquires may wait or ask for a watchdog.
func (r *rule) newOperation(c feature.Client, args [][]byte, acquires bool) (_ *operation, err error) {
	identity := c.Identity()
	op := &operation{rule: r, lockKey: lockKey{identity.DB, string(args[1])}, identity: identity, gone: c.Peer().Gone, owner: string(args[2]), lease: r.TTL}
	if op.owner == "" {
		return nil, errNoOwner
	}
	op.pinned = r.pins.wanted()
	var leases, waits bool
	for options := args[3:]; len(options) > 0 && err == nil; options = options[1:] {
		switch option, valued := options[0], len(options) > 1; {
		case resp.Is(option, "px") && valued && !leases:
			leases, options = true, options[1:]
			op.lease, err = duration("PX", options[0], 1)
		case resp.Is(option, "wait") && valued && !waits && acquires:
			waits, options = true, options[1:]
			op.maxWait, err = duration("WAIT", options[0], 0)
		case resp.Is(option, "watchdog") && !op.watched && acquires:
			op.watched = true
		default:
			err = script.ErrSyntax
		}
	}
	return op, err
}

func duration(option string, arg []byte, least int64) (_ time.Duration, err error) {
	millis, err := script.Number(option, arg, least, maxMillis)
	return time.Duration(millis) * time.Millisecond, err
}

// eval returns the request that runs one of the lock scripts.
func (op *operation) eval(action *script.Action, args ...string) script.Request {
	grant, oldGrant := grantOf(op.key), command.CompanionV1("lock", []byte(op.key))
	if oldGrant == grant {
		oldGrant = ""
	}
	return action.Eval([]string{op.key, grant}, append(args, flag(op.pinned), oldGrant)...)
}

func flag(set bool) string {
	if set {
		return "1"
	}
	return "0"
}

// send answers the command. If the rule has replicas, conclude waits for them, and the client's later commands wait too.
func (op *operation) send(c feature.Client, request script.Request, conclude func(reply []byte) []byte) {
	if op.Replicas > 0 && !script.InMulti(c) {
		c.Reply(conclude(op.runner.Ask(c, request)))
		return
	}
	op.runner.Send(c, request, conclude)
}

func (r *rule) acquire(c feature.Client, args [][]byte) error {
	op, err := r.newOperation(c, args, true)
	switch {
	case err != nil:
	case op.maxWait > 0 && !script.InMulti(c):
		c.Reply(op.wait(c))
	default:
		op.send(c, op.attempt(true), func(reply []byte) []byte { return op.answer(op.confirm(reply)) })
	}
	return err
}

// attempt returns the request for the lock. Without mayTake, it succeeds only if the owner holds the lock already.
func (op *operation) attempt(mayTake bool) script.Request {
	return op.eval(acquiring, op.owner, resp.Millis(op.lease), flag(mayTake))
}

// tokenIn returns the token in the reply to an attempt, if it holds one.
func tokenIn(reply []byte) (token int64, granted bool) {
	token, _ = resp.Int(reply)
	return token, token > 0
}

// confirm takes the reply to an attempt. It lists a pinned lock, and waits for the rule's replicas. If too few of them have the lock, it
// gives the lock back and returns an error reply.
func (op *operation) confirm(reply []byte) []byte {
	token, granted := tokenIn(reply)
	op.listPin(reply)
	if !granted || op.Replicas == 0 {
		return reply
	}
	if err := op.replicate(op.renewal(token, op.lease, 0)); err != nil {
		op.abandon(token)
		return resp.Errorf("the lock was not granted: %v", err)
	}
	return reply
}

// answer turns the reply to the last attempt into the client's.
func (op *operation) answer(reply []byte) []byte {
	token, granted := tokenIn(reply)
	switch {
	case resp.IsError(reply):
	case !granted:
		op.stats.busy.Inc()
		return resp.Null(op.identity.Protocol)
	default:
		op.stats.granted.Inc()
		if op.watched {
			op.watch(token)
		}
	}
	return reply
}

func (op *operation) renewal(token int64, lease, maxHold time.Duration) script.Request {
	return op.eval(renewing, op.owner, resp.Millis(lease), strconv.FormatInt(token, 10), resp.Millis(maxHold))
}

// abandon frees a lock whose token the client will not get. If that fails, the lease ends it.
func (op *operation) abandon(token int64) {
	op.afterRelease(op.runner.AskAs(op.identity, op.eval(releasing, op.owner, op.channel(), strconv.FormatInt(token, 10))), anyWaiter)
}

func (r *rule) extend(c feature.Client, args [][]byte) error {
	op, err := r.newOperation(c, args, false)
	if err != nil {
		return err
	}
	request := op.eval(extending, op.owner, resp.Millis(op.lease))
	op.send(c, request, func(reply []byte) []byte {
		op.listPin(reply)
		switch extended, ok := resp.Int(reply); {
		case !ok:
		case extended == 0:
			op.stats.lost.Inc()
		case op.Replicas > 0:
			if err := op.replicate(request); err != nil {
				return resp.Errorf("the longer lease may not survive a failover: %v", err)
			}
		}
		return reply
	})
	return nil
}

func (r *rule) release(c feature.Client, args [][]byte) error {
	op, err := r.newOperation(c, args, false)
	if err != nil {
		return err
	}
	if op.redis.Clustered() && !script.InMulti(c) {
		// What the lock protects may be on its way to another node, and must not be overtaken.
		if err := c.Drain(); err != nil {
			return err
		}
	}
	channel := op.channel()
	announceOn, next := channel, op.queues.chooseSuccessor(channel)
	if next == localWaiter {
		announceOn = ""
	}
	op.runner.Send(c, op.eval(releasing, op.owner, announceOn), func(reply []byte) []byte {
		switch freed := op.afterRelease(reply, next); {
		case resp.IsError(reply):
			return reply
		case !freed:
			op.stats.lost.Inc()
			return no
		}
		op.stats.releases.Inc()
		return yes
	})
	// Waking the next waiter before the reply puts its attempt right behind the release, and saves a round trip.
	if next == localWaiter {
		op.queues.wake(channel, anyToken)
	}
	return nil
}

// afterRelease tells waiters and the watchdog of the release script's reply, and reports whether it freed the lock.
func (op *operation) afterRelease(reply []byte, next successor) bool {
	listeners := int64(unknownListeners)
	if pair := resp.Elements(reply); pair != nil {
		reply = pair[0]
		listeners, _ = resp.Int(pair[1])
	}
	token, _ := resp.Int(reply)
	channel := op.channel()
	if next == remoteWaiter {
		op.queues.adjustYield(channel, token, listeners)
	}
	switch {
	case token == 0:
		return false
	case next == localWaiter:
		op.queues.announceUnlessTaken(channel)
	case listeners == unknownListeners:
		op.queues.announce(channel)
	}
	op.queues.wake(channel, token)
	op.watchdogs.stop(op.lockKey, token)
	return true
}
