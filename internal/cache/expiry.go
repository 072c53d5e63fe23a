package cache

import (
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// longestTTL keeps the arithmetic from overflowing. A longer TTL is left as it is.
const longestTTL = 100 * 365 * 24 * time.Hour

// expiry is where and how a command gives a TTL.
type expiry struct {
	word     int // index of the command's name or option that sets the unit
	number   int // index of the number
	unit     time.Duration
	absolute bool
	precise  string // the word for milliseconds
	// irregular is for a command with two TTLs or too few arguments. Another word would change what Redis makes of it.
	irregular bool
}

var expiryWords = map[string]expiry{
	"ex":        {unit: time.Second, precise: "PX"},
	"px":        {unit: time.Millisecond, precise: "PX"},
	"exat":      {unit: time.Second, absolute: true, precise: "PXAT"},
	"pxat":      {unit: time.Millisecond, absolute: true, precise: "PXAT"},
	"setex":     {unit: time.Second, precise: "PSETEX"},
	"psetex":    {unit: time.Millisecond, precise: "PSETEX"},
	"expire":    {unit: time.Second, precise: "PEXPIRE"},
	"pexpire":   {unit: time.Millisecond, precise: "PEXPIRE"},
	"expireat":  {unit: time.Second, absolute: true, precise: "PEXPIREAT"},
	"pexpireat": {unit: time.Millisecond, absolute: true, precise: "PEXPIREAT"},
}

func isExpireCommand(name string) bool {
	return name == "expire" || name == "pexpire" || name == "expireat" || name == "pexpireat"
}

// options yields the index and lower-case name of each option of SET, GETEX or the EXPIRE family.
func options(name string, args [][]byte) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		at := 3
		if name == "getex" {
			at = 2
		} else if name != "set" && !isExpireCommand(name) {
			return
		}
		for ; at < len(args); at++ {
			word, _, _ := strings.Cut(strings.ToLower(string(args[at])), "\x00") // Redis reads no further.
			if !yield(at, word) {
				return
			}
			if _, timed := expiryWords[word]; timed || strings.HasPrefix(word, "if") {
				at++ // It takes a value.
			}
		}
	}
}

// option returns the index of an option, or 0.
func option(name string, args [][]byte, want string) int {
	for at, word := range options(name, args) {
		if word == want {
			return at
		}
	}
	return 0
}

func findExpiry(name string, args [][]byte) (found expiry, timed bool) {
	if e, ok := expiryWords[name]; ok {
		e.number, e.irregular = 2, !isExpireCommand(name) && len(args) != 4
		return e, true
	}
	for at, word := range options(name, args) {
		if e, ok := expiryWords[word]; ok {
			e.word, e.number, e.irregular = at, at+1, timed
			found, timed = e, true // Redis takes the last.
		}
	}
	return found, timed
}

// life returns how long from now the command lets its key live, which may be negative.
func (e expiry) life(args [][]byte) (time.Duration, bool) {
	if e.number >= len(args) {
		return 0, false
	}
	n, ok := resp.ParseInt(args[e.number])
	if !ok || n > int64(2*longestTTL/e.unit) {
		return 0, false
	}
	life := time.Duration(max(n, 0)) * e.unit
	if e.absolute {
		life -= time.Duration(time.Now().UnixNano())
	}
	return life, life <= longestTTL
}

// deletes reports whether the command may remove its key at once. Redis's clock may be ahead of ours.
func (e expiry) deletes(args [][]byte) bool {
	life, ok := e.life(args)
	return ok && (life <= 0 || e.absolute && life <= time.Second)
}

// with returns the command with another life, in milliseconds if precise.
func (e expiry) with(args [][]byte, life time.Duration, precise bool) [][]byte {
	args = slices.Clone(args)
	if e.absolute {
		life += time.Duration(time.Now().UnixNano())
	}
	unit := e.unit
	if precise && !e.irregular {
		args[e.word], unit = []byte(e.precise), time.Millisecond
	}
	n := (life + unit/2) / unit
	args[e.number] = strconv.AppendInt(nil, int64(max(n, 1)), 10)
	return args
}

func milliseconds(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }
