// Package recipe holds what locks, stock and rate limits have in common: each
// command that they add is one script, run once, in the client's order and
// within the client's rights.
package recipe

import (
	_ "embed"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Commit defines commit(writes), with which a script makes more than one write.
//
//go:embed commit.lua
var Commit string

// Clock defines micros and now, Redis's time in microseconds and milliseconds.
//
//go:embed clock.lua
var Clock string

// Action is something that the proxy does to a key for a client.
type Action struct {
	plain  []string // what a user must be allowed on the key
	inside []string // what it must be allowed too, beside the request itself, to send that request
	script []byte   // EVAL and the source, encoded
	ways   sync.Map // user name to *way
}

// sampleArguments follow the key in a command about which Redis is only asked.
var sampleArguments = map[string][]string{
	"GET": nil, "SET": {"v"}, "SETNX": {"v"}, "DEL": nil, "TYPE": nil, "INCRBY": {"1"}, "DECRBY": {"1"},
	"PTTL": nil, "PEXPIRE": {"1"}, "PEXPIREAT": {"1"}, "PEXPIRETIME": nil,
	"LINDEX": {"0"}, "LLEN": nil, "LSET": {"0", "v"}, "LTRIM": {"0", "0"}, "RPUSH": {"v"},
	"XADD": {"*", "f", "v"}, "XLEN": nil,
	"TIME": nil, // takes no key
}

func sample(name, key string) []byte {
	if name == "TIME" {
		return resp.Command(name)
	}
	return resp.Command(append([]string{name, key}, sampleArguments[name]...)...)
}

var (
	padding    = regexp.MustCompile(`(?m)^\s*--.*\n|^\s+`)
	quotedWord = regexp.MustCompile(`'([A-Z]+)'`)
)

// NewAction returns an action for users who may run the plain commands, named in upper case, on its key.
func NewAction(plain ...string) *Action { return &Action{plain: plain, inside: plain} }

// NewScript is NewAction for one that runs the pieces of Lua, joined.
//
// The source travels with every request, less its comments. With EVALSHA, a
// NOSCRIPT would come back after the client's later commands had run.
func NewScript(plain []string, pieces ...string) *Action {
	source := padding.ReplaceAllString(strings.Join(pieces, ""), "")
	a := &Action{plain: plain, script: redcon.AppendBulkString(redcon.AppendBulkString(nil, "EVAL"), source)}
	words := map[string]bool{}
	for _, name := range plain {
		words[name] = true
	}
	for _, match := range quotedWord.FindAllStringSubmatch(source, -1) {
		words[match[1]] = true
	}
	for name := range sampleArguments {
		if words[name] {
			a.inside = append(a.inside, name)
		}
	}
	return a
}

// Request is an action on one key.
type Request struct {
	Action *Action
	Key    string
	Raw    []byte
}

// Eval returns the request that runs a script. The first of keys is the client's, and the others share its slot.
func (a *Action) Eval(keys []string, args ...string) Request {
	const usualArguments = 128
	raw := redcon.AppendArray(make([]byte, 0, len(a.script)+usualArguments), 3+len(keys)+len(args))
	raw = redcon.AppendBulkString(append(raw, a.script...), strconv.Itoa(len(keys)))
	for _, words := range [][]string{keys, args} {
		for _, word := range words {
			raw = redcon.AppendBulkString(raw, word)
		}
	}
	return Request{a, keys[0], raw}
}
