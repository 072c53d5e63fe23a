package lock

// This file is about locks that applications take and free with Redis's own commands.

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
)

// addExpiry gives the rule's TTL to a lock that would be taken with none, and so outlive a holder that crashes.
func (l *Locks) addExpiry(c feature.Client, cmd *feature.Command) bool {
	args, isSet := cmd.Args, cmd.Spec.Name == "set"
	if len(args) < 3 || isSet && !bareNX(args[3:]) || !isSet && len(args) > 3 {
		return false
	}
	r := l.rules.Load().Match(c.Identity().DB, args[1])
	if r == nil {
		return false
	}
	expiry := [][]byte{[]byte("PX"), []byte(resp.Millis(r.TTL))}
	if isSet {
		c.Send(feature.Request{Raw: resp.AppendCommand(nil, slices.Concat(args, expiry)...)})
		return true
	}

	set := slices.Concat([][]byte{[]byte("SET"), args[1], args[2], []byte("NX")}, expiry)
	request := script.Request{Action: settingNX, Key: string(args[1]), Raw: resp.AppendCommand(nil, set...)}
	if script.InMulti(c) && !l.runner.Direct(c.Identity(), request) {
		return false
	}
	l.runner.Send(c, request, func(reply []byte) []byte {
		switch {
		case resp.IsError(reply):
			return reply
		case resp.IsNull(reply):
			return no
		}
		return yes
	})
	return true
}

// bareNX reports whether SET's options hold NX and no expiry.
func bareNX(options [][]byte) (nx bool) {
	for _, option := range options {
		if resp.Is(option, "nx") {
			nx = true
		} else if !resp.Is(option, "get") {
			return false
		}
	}
	return nx
}

// followRelease wakes a lock's waiters after a command that may have deleted it, such as DEL or an unlock script.
func (l *Locks) followRelease(c feature.Client, cmd *feature.Command) bool {
	if !cmd.Spec.Is(command.Shared) {
		return false
	}
	db, config := c.Identity().DB, l.rules.Load().Config
	var channels []string
	for at, access := range cmd.Spec.Keys(cmd.Args) {
		if key := cmd.Args[at]; access != command.Reads && l.queues.mayAwait(key) {
			channels = append(channels, lockKey{db, string(key)}.channel())
		}
	}
	// A command that can take memory deletes nothing, unless it is a script. A MOVE may concern the cache of another database.
	_, _, arrives := cmd.Spec.Arrival(cmd.Args)
	if channels == nil || cmd.Spec.Is(command.Grows) && !cmd.Spec.Is(command.Script) || arrives {
		return false
	}
	for at := range cmd.Spec.Keys(cmd.Args) {
		if rule := config.Match(db, cmd.Args[at]); rule != nil && rule.Kind.Caches() {
			return false // The cache must handle this command. The waiters find the lock free at their next recheck.
		}
	}
	c.Send(feature.Request{Raw: cmd.Raw, Hook: feature.Rewrite(func(reply []byte) []byte {
		for _, channel := range channels {
			l.queues.wake(channel, anyToken)
		}
		return reply
	})})
	return true
}
