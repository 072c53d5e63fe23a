package sample

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Sign is a kind of write that a plain cache does not need, and so a hint that a key is a session, lock or counter. It proves nothing:
// only the user knows what a key is for.
type Sign uint8

// The signs. The first two depend on a key's earlier commands, and the others only on the command itself.
const (
	UnaskedWrite Sign = iota // a value that answers no miss
	Renewal                  // an EXPIRE that follows a hit
	WriteIfAbsent
	Increment
	Script
	OtherWrite
	signs
)

// storesEntry reports whether a command stores a string or fields of a hash, as a cache's fill does.
func storesEntry(spec *command.Spec) bool {
	return spec.Op() == command.SetFields || spec.Op() == command.Replace && spec.Type == command.String
}

// ifAbsent reports whether a write stores only if the key is absent. Parsing SET's options allocates, so it first checks that one
// argument is NX.
func ifAbsent(cmd *feature.Command) bool {
	isNX := func(arg []byte) bool { return resp.Is(arg, "nx") }
	return (cmd.Spec.Name != "set" || slices.ContainsFunc(cmd.Args, isNX)) && cmd.Spec.IfAbsent(cmd.Args)
}

// signOf returns the sign that a write is by itself, if any.
func signOf(cmd *feature.Command) (Sign, bool) {
	switch op := cmd.Spec.Op(); {
	case storesEntry(cmd.Spec):
		return WriteIfAbsent, ifAbsent(cmd)
	case op.Reads(), op == command.Expire, op == command.Persist, slices.Contains(cacheDeletes, cmd.Spec.Name):
		return 0, false
	case op == command.Increment:
		return Increment, true
	case op == command.RunScript:
		return Script, true
	}
	return OtherWrite, true
}

// cacheDeletes are the deletes that a plain cache sends. GETDEL is left out, since it is used to redeem one-time codes.
var cacheDeletes = []string{"del", "unlink", "hdel"}
