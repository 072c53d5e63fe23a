// Package script holds what locks, stock and rate limits have in common: each
// command that they add is one script, run once, in the client's order and
// within the client's rights.
package script

import (
	_ "embed"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Commit defines commit(writes), with which a script makes more than one write, and peek(name).
//
//go:embed commit.lua
var Commit string

// Clock defines micros and now, Redis's time in microseconds and milliseconds. It calls TIME or, where that is refused, looks at KEYS[1].
//
//go:embed clock.lua
var Clock string

// Action is something that the proxy does to a key.
type Action struct {
	name   string
	plain  []string // the commands that a user must be allowed on the key
	calls  []string // the commands that the script calls
	source string   // empty if the action is no script
}

// bySource holds every script. It does not change once the packages are initialized.
var bySource = map[string]*Action{}

// NewCommand returns an action that sends one command, for users who may run the command plain on its key.
func NewCommand(plain string) *Action { return &Action{name: plain, plain: []string{plain}} }

// New returns an action that runs the pieces of Lua, joined. It is for package-level variables. plain lists
// the commands that a user must be allowed on the key, and calls those that the script cannot do without.
//
// The source travels with every request, less its comments. With EVALSHA, a
// NOSCRIPT would come back after the client's later commands had run.
func New(name, plain, calls string, pieces ...string) *Action {
	var source strings.Builder
	for line := range strings.Lines(strings.Join(pieces, "")) {
		if line = strings.TrimLeft(line, " \n"); !strings.HasPrefix(line, "--") {
			source.WriteString(line)
		}
	}
	a := &Action{name, strings.Fields(plain), strings.Fields(calls), source.String()}
	bySource[a.source] = a
	return a
}

// Calls returns the commands that the actions' scripts call. Some may be listed twice.
func Calls(actions ...*Action) (commands []string) {
	for _, a := range actions {
		commands = slices.Concat(commands, a.calls)
	}
	return commands
}

// Request is an action on one key.
type Request struct {
	Action *Action
	Key    string
	Raw    []byte
}

// Eval returns the request that runs a script. The keys share a slot, and all but the first are the proxy's own.
func (a *Action) Eval(keys []string, args ...string) Request {
	const usualArguments = 256
	raw := redcon.AppendArray(make([]byte, 0, len(a.source)+usualArguments), 3+len(keys)+len(args))
	for _, words := range [][]string{{"EVAL", a.source, strconv.Itoa(len(keys))}, keys, args} {
		for _, word := range words {
			raw = redcon.AppendBulkString(raw, word)
		}
	}
	return Request{a, keys[0], raw}
}

// examples returns a use of each named command on the request's key.
func (r Request) examples(names []string) (commands [][]byte) {
	for _, name := range names {
		commands = append(commands, resp.Command(acl.Example(name, r.Key)...))
	}
	return commands
}
