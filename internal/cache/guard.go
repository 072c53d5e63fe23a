package cache

import (
	_ "embed"
	"errors"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// A guard is a command that runs in one transaction with a write and removes
// what the write should not have left, so that no reader ever sees it.

var (
	//go:embed guard.lua
	guardLua string

	errUnguarded = errors.New("this write could leave a part of a read-through value; " +
		"to prevent that, its user needs MULTI, EXEC, PEXPIRE and DEL on the key")
)

// dropFragment deletes key if the write has just created it: every cached entry has a TTL, and a new key has none.
func dropFragment(key []byte) []byte { return expire(key, 0, "NX") }

func dropKey(key []byte) []byte { return resp.Command("DEL", string(key)) }

func (p *plan) guard(t target, guard []byte) {
	// Inside MULTI a blocking command would not block, and an unknown one may not be allowed there.
	if p.spec.Is(command.Blocking | command.Opaque | command.Slow) {
		p.after = append(p.after, guard)
		return
	}
	p.guards = append(p.guards, guard)
	if p.unguarded {
		return
	}
	examples := [][]byte{resp.Multi, resp.Exec, dropFragment(t.key), dropKey(t.key)}
	p.unguarded = !t.rule.allows(p.identity, mayGuard, p.original, examples...)
	if p.unguarded && (p.inMulti || p.spec.HidesKeys) {
		// The write is about to be refused. A remembered answer may be about another key, so Redis is asked about this one.
		p.unguarded = p.set.acl.Check(p.identity, examples...) != nil
	}
}

// guardScript lets a key survive a script only if it is the same entry as before.
// dropFragment would not do: a script can give a fragment a TTL, and the proxy cannot tell whether it ran SET or APPEND.
func (p *plan) guardScript(c feature.Client, t target) {
	_ = c.Drain() // Behind a lost write, the script is not sent.
	guard := dropKey(t.key)
	if deadline := t.rule.deadline(t.key); deadline > 0 {
		compare := resp.Command("EVAL", guardLua, "1", string(t.key), strconv.FormatInt(deadline, 10))
		if t.rule.allows(p.identity, mayCompare, p.original, compare, resp.Command("PEXPIRETIME", string(t.key))) {
			guard = compare
		}
	}
	p.guard(t, guard)
}

// guarded returns the write as it is sent outside a client's transaction.
func (p *plan) guarded(raw []byte) [][]byte {
	if p.guards == nil && !p.enclosed {
		return append([][]byte{raw}, aside.Commands(p.closing.inline)...)
	}
	return slices.Concat([][]byte{resp.Multi, raw}, p.guards, aside.Commands(p.closing.inline), [][]byte{resp.Exec})
}

// unwrap takes the replies to guarded apart. whole is false if the guards did not run with the write.
func (p *plan) unwrap(replies [][]byte) (reply []byte, guards [][]byte, whole bool) {
	if p.guards == nil && !p.enclosed {
		p.closing.take(replies[1:])
		return replies[0], nil, true
	}
	queued, exec := replies[1], replies[len(replies)-1]
	switch results := resp.Elements(exec); {
	case len(results) > 0:
		guards = results[1:][:len(p.guards)]
		p.closing.take(results[1+len(guards):])
		return results[0], guards, resp.FirstError(guards) == nil
	case resp.IsError(replies[0]) || resp.IsError(queued):
		// Either MULTI was refused and the write ran on its own, or the write was refused.
		return queued, nil, false
	case resp.HasCode(exec, "EXECABORT"):
		// Redis has refused a command that the proxy added, and nothing has run. The write is not sent again, since the client's later
		// commands may have run by now. The next write asks for the user's rights anew.
		p.forgetRights()
		if failure := resp.FirstError(replies); resp.HasCode(failure, "OOM") {
			return failure, nil, false
		}
	}
	return exec, nil, false
}

// The topics of the questions that a write asks about what the proxy would add on the client's connection.
const mayVoid, mayGuard, mayCompare, mayRecord = "void ", "guard ", "compare ", "record "

// allows reports whether who may run commands like these on the rule's keys. Redis's answer is remembered for a few seconds, by topic.
// own is the client's own command. If Redis refuses that one too, the answer says nothing about the topic, and is not remembered.
func (r *rule) allows(who *upstream.Identity, topic string, own []byte, commands ...[]byte) bool {
	return r.allowsAll(who, topic, own, func() [][]byte { return commands })
}

// allowsAll is allows for commands that are not worth building while the answer is remembered.
func (r *rule) allowsAll(who *upstream.Identity, topic string, own []byte, commands func() [][]byte) bool {
	return r.set.acl.Recall(who, topic+r.Name, func() (plain, extra [][]byte) { return [][]byte{own}, commands() }) == acl.Allowed
}

func (r *rule) mayKeepRecord(who *upstream.Identity, own, key []byte) bool {
	return r.allowsAll(who, mayRecord, own, func() [][]byte { return aside.Rights(key) })
}

// forgetRights drops the remembered answers about the client's user, after Redis has refused what it had allowed.
func (p *plan) forgetRights() {
	for _, t := range p.targets {
		for _, topic := range []string{mayVoid, mayGuard, mayCompare, mayRecord, mayIndex} {
			p.set.acl.Forget(p.identity, topic+t.rule.Name)
		}
	}
}
