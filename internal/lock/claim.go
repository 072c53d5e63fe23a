package lock

import (
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// maxMillis, a century, keeps deadlines within a time.Duration and exact in a script.
const maxMillis = 36500 * 24 * 3600 * 1000

var (
	yes, no    = redcon.AppendInt(nil, 1), redcon.AppendInt(nil, 0)
	errNoOwner = resp.Errorf("the owner is empty: give a value that no other holder uses")
)

// claim is one LOCK command.
type claim struct {
	*rule
	name
	identity *upstream.Identity
	gone     <-chan struct{}
	owner    string
	lease    time.Duration
	patience time.Duration
	watched  bool
	token    int64 // once a waiter has the lock
}

// newClaim reads a command's arguments. Only one that acquires may wait or ask for a watchdog.
func (r *rule) newClaim(c feature.Client, args [][]byte, acquires bool) (_ *claim, failure []byte) {
	identity := c.Identity()
	k := &claim{rule: r, name: name{identity.DB, string(args[1])}, identity: identity, gone: c.Gone(), owner: string(args[2]), lease: r.TTL}
	if k.owner == "" {
		return nil, errNoOwner
	}
	var leases, waits bool
	for options := args[3:]; len(options) > 0 && failure == nil; options = options[1:] {
		switch option, valued := options[0], len(options) > 1; {
		case resp.Is(option, "px") && valued && !leases:
			leases, options = true, options[1:]
			k.lease, failure = duration("PX", options[0], 1)
		case resp.Is(option, "wait") && valued && !waits && acquires:
			waits, options = true, options[1:]
			k.patience, failure = duration("WAIT", options[0], 0)
		case resp.Is(option, "watchdog") && !k.watched && acquires:
			k.watched = true
		default:
			failure = script.ErrSyntax
		}
	}
	return k, failure
}

func duration(option string, arg []byte, least int64) (_ time.Duration, failure []byte) {
	millis, failure := script.Number(option, arg, least, maxMillis)
	return time.Duration(millis) * time.Millisecond, failure
}

// send answers the command. Where conclude waits for replicas, so do the client's later commands.
func (k *claim) send(c feature.Client, request script.Request, conclude func(reply []byte) []byte) {
	if k.Replicas > 0 && !script.InMulti(c) {
		c.Reply(conclude(k.runner.Ask(c, request)))
		return
	}
	k.runner.Send(c, request, conclude)
}

func (r *rule) acquire(c feature.Client, args [][]byte) (failure []byte) {
	k, failure := r.newClaim(c, args, true)
	switch {
	case failure != nil:
	case k.patience > 0 && !script.InMulti(c):
		c.Reply(k.wait(c))
	default:
		k.send(c, k.attempt(true), func(reply []byte) []byte { return k.answer(k.confirm(reply)) })
	}
	return failure
}

// attempt asks for the lock. Out of turn, it gets it only if the owner holds it already.
func (k *claim) attempt(inTurn bool) script.Request {
	turn := "0"
	if inTurn {
		turn = "1"
	}
	return k.eval(acquiring, k.owner, script.Millis(k.lease), turn)
}

// tokenIn returns the token in the reply to an attempt, if it holds one.
func tokenIn(reply []byte) (token int64, granted bool) {
	token, _ = resp.Int(reply)
	return token, token > 0
}

// confirm passes on the reply to an attempt, unless too few replicas have the lock that it grants.
func (k *claim) confirm(reply []byte) []byte {
	token, granted := tokenIn(reply)
	if !granted || k.Replicas == 0 {
		return reply
	}
	if err := k.replicate(k.renewal(token, 0)); err != nil {
		k.abandon(token)
		return resp.Errorf("the lock was not granted: %v", err)
	}
	return reply
}

// answer turns the reply to the last attempt into the client's.
func (k *claim) answer(reply []byte) []byte {
	token, granted := tokenIn(reply)
	switch {
	case resp.IsError(reply):
	case !granted:
		k.stats.busy.Inc()
		return resp.Null(k.identity.Protocol)
	default:
		k.stats.granted.Inc()
		if k.watched {
			k.watch(token)
		}
	}
	return reply
}

func (k *claim) renewal(token int64, maxHold time.Duration) script.Request {
	return k.eval(renewing, k.owner, script.Millis(k.lease), strconv.FormatInt(token, 10), script.Millis(maxHold))
}

// abandon frees a lock whose token the client will not get. If that fails, the lease ends it.
func (k *claim) abandon(token int64) {
	k.released(k.runner.AskAs(k.identity, k.eval(releasing, k.owner, k.channel(), strconv.FormatInt(token, 10))), forAnyone)
}

func (r *rule) extend(c feature.Client, args [][]byte) (failure []byte) {
	k, failure := r.newClaim(c, args, false)
	if failure != nil {
		return failure
	}
	request := k.eval(extending, k.owner, script.Millis(k.lease))
	k.send(c, request, func(reply []byte) []byte {
		switch extended, ok := resp.Int(reply); {
		case !ok:
		case extended == 0:
			k.stats.lost.Inc()
		case k.Replicas > 0:
			if err := k.replicate(request); err != nil {
				return resp.Errorf("the longer lease may not survive a failover: %v", err)
			}
		}
		return reply
	})
	return nil
}

func (r *rule) release(c feature.Client, args [][]byte) (failure []byte) {
	k, failure := r.newClaim(c, args, false)
	if failure != nil {
		return failure
	}
	channel := k.channel()
	announceOn, kind := channel, k.queues.beginRelease(channel)
	if kind == inTurn {
		announceOn = ""
	}
	k.runner.Send(c, k.eval(releasing, k.owner, announceOn), func(reply []byte) []byte {
		switch freed := k.released(reply, kind); {
		case resp.IsError(reply):
			return reply
		case !freed:
			k.stats.lost.Inc()
			return no
		}
		k.stats.releases.Inc()
		return yes
	})
	// The next waiter's attempt can travel right behind the release, which saves the lock a round trip of lying free.
	if kind == inTurn {
		k.queues.wake(channel, anyToken)
	}
	return nil
}

// released does what follows from the release script's reply, and reports whether it freed the lock.
func (k *claim) released(reply []byte, kind release) bool {
	listeners := int64(uncounted)
	if told := resp.Elements(reply); told != nil {
		reply = told[0]
		listeners, _ = resp.Int(told[1])
	}
	token, _ := resp.Int(reply)
	channel := k.channel()
	if kind == endingATurn {
		k.queues.endTurn(channel, token, listeners)
	}
	switch {
	case token == 0:
		return false
	case kind == inTurn:
		k.queues.announceUnlessTaken(channel)
	case listeners == uncounted:
		k.queues.announce(channel)
	}
	k.queues.wake(channel, token)
	k.watchdogs.dismiss(k.name, token)
	return true
}
