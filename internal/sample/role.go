package sample

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Role is what keys appear to be for. Of two that one key shows, the later in this list holds.
type Role uint8

// The roles.
const (
	Cache  Role = iota // nothing speaks against it
	Stored             // values that are not computed again when they are missing
	Session
	Counter
	Queue
	Lock
)

func (r Role) String() string {
	return [...]string{Cache: "a cache", Stored: "stored data", Session: "sessions", Counter: "counters", Queue: "queues", Lock: "locks"}[r]
}

// guard is a way to write that both locks and some cache libraries use. It is a fill only after a miss.
type guard uint8

const (
	unguarded guard = iota
	byNX
	byScript
)

// tells returns what a write says about its keys.
func tells(cmd *feature.Command) (Role, guard) {
	switch cmd.Spec.Name {
	case "set":
		if slices.ContainsFunc(cmd.Args[min(3, len(cmd.Args)):], func(arg []byte) bool { return resp.Is(arg, "nx") }) {
			return Cache, byNX
		}
		return Cache, unguarded
	case "setex", "psetex", "mset", "getex", "hset", "hmset", "hdel", "del", "unlink", "expire", "pexpire", "expireat", "pexpireat", "persist":
		return Cache, unguarded
	case "setnx", "msetnx":
		return Cache, byNX
	case "eval", "evalsha", "fcall":
		return Cache, byScript
	case "incr", "incrby", "incrbyfloat", "decr", "decrby", "hincrby", "hincrbyfloat", "zincrby", "pfadd":
		return Counter, unguarded
	case "lpush", "rpush", "lpop", "rpop", "lmove", "rpoplpush", "lmpop", "zpopmin", "zpopmax", "xadd", "xack":
		return Queue, unguarded
	}
	switch {
	case cmd.Spec.Is(command.Blocking):
		return Queue, unguarded
	case bytes.HasPrefix(cmd.Args[0], []byte("LOCK.")), bytes.HasPrefix(cmd.Args[0], []byte("lock.")):
		return Lock, unguarded
	}
	return Stored, unguarded
}

func wordIn(words string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)(^|\PL)(` + words + `)s?($|\PL)`)
}

var names = []struct {
	role  Role
	words *regexp.Regexp
}{
	{Lock, wordIn("lock|redlock|mutex|semaphore")},
	{Queue, wordIn("queue|bull")},
	{Counter, wordIn("counter|ratelimit|throttle")},
	{Session, wordIn("session|sess")},
}

// roleByName goes by the shape's literal words, so that one article about locks does not make articles locks.
func roleByName(shape Shape) Role {
	for _, name := range names {
		if name.words.MatchString(string(shape)) {
			return name.role
		}
	}
	return Cache
}
