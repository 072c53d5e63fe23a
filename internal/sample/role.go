package sample

import (
	"bytes"
	"regexp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/shape"
)

// Role is what keys appear to be for. If a key shows two, the later one in this list counts.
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

// writeMode singles out the ways of writing that both locks and some cache libraries use. Such a write is a fill only after a miss.
type writeMode uint8

const (
	plainWrite writeMode = iota
	byNX
	byScript
)

// storesEntry reports whether a command stores a string or fields of a hash, as a cache's fill does.
func storesEntry(spec *command.Spec) bool {
	return spec.Op() == command.SetFields || spec.Op() == command.Replace && spec.Type == command.String
}

// rolesOfWrites has what the table of command meanings does not say: which kind of application sends a command.
var rolesOfWrites = map[string]Role{
	"del": Cache, "unlink": Cache, "hdel": Cache, "getex": Cache, "getset": Stored, "bitop": Stored, "append": Stored, "pfadd": Counter,
	"lpush": Queue, "rpush": Queue, "lpop": Queue, "rpop": Queue, "lmove": Queue, "rpoplpush": Queue, "lmpop": Queue,
	"zpopmin": Queue, "zpopmax": Queue, "xadd": Queue, "xack": Queue,
}

// ifAbsent looks for the word NX before it has SET's options parsed, since that allocates and most SETs have none.
func ifAbsent(cmd *feature.Command) bool {
	isNX := func(arg []byte) bool { return resp.Is(arg, "nx") }
	return (cmd.Spec.Name != "set" || slices.ContainsFunc(cmd.Args, isNX)) && cmd.Spec.IfAbsent(cmd.Args)
}

// classify returns what a write says about its keys.
func classify(cmd *feature.Command) (Role, writeMode) {
	role, listed := rolesOfWrites[cmd.Spec.Name]
	switch op := cmd.Spec.Op(); {
	case listed:
		return role, plainWrite
	case storesEntry(cmd.Spec) && ifAbsent(cmd):
		return Cache, byNX
	case storesEntry(cmd.Spec), op == command.Expire, op == command.Persist:
		return Cache, plainWrite
	case op == command.RunScript:
		return Cache, byScript
	case op == command.Increment:
		return Counter, plainWrite
	case cmd.Spec.Is(command.Blocking):
		return Queue, plainWrite
	case bytes.HasPrefix(cmd.Args[0], []byte("LOCK.")), bytes.HasPrefix(cmd.Args[0], []byte("lock.")):
		return Lock, plainWrite
	}
	return Stored, plainWrite
}

func wordIn(words string) *regexp.Regexp {
	return regexp.MustCompile(`(?i)(^|\PL)(` + words + `)s?($|\PL)`)
}

var roleWords = []struct {
	role  Role
	words *regexp.Regexp
}{
	{Lock, wordIn("lock|redlock|mutex|semaphore")},
	{Queue, wordIn("queue|bull")},
	{Counter, wordIn("counter|ratelimit|throttle")},
	{Session, wordIn("session|sess")},
}

// roleByName goes by the shape's literal words, so that one article about locks does not make articles locks.
func roleByName(s shape.Shape) Role {
	for _, name := range roleWords {
		if name.words.MatchString(string(s)) {
			return name.role
		}
	}
	return Cache
}
