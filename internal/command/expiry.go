package command

import (
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// LongestTTL is the longest TTL that Expiry.Life accepts, so that arithmetic on it cannot overflow.
const LongestTTL = 100 * 365 * 24 * time.Hour

// ttlForm is one way to write a TTL.
type ttlForm struct {
	unit     time.Duration // 0 for no TTL
	absolute bool
	precise  string // the command or option that says the same in milliseconds
}

var (
	seconds          = ttlForm{time.Second, false, "PX"}
	milliseconds     = ttlForm{time.Millisecond, false, "PX"}
	unixSeconds      = ttlForm{time.Second, true, "PXAT"}
	unixMilliseconds = ttlForm{time.Millisecond, true, "PXAT"}

	ttlOptions = map[string]ttlForm{"ex": seconds, "px": milliseconds, "exat": unixSeconds, "pxat": unixMilliseconds}
)

func (f ttlForm) named(precise string) ttlForm { return ttlForm{f.unit, f.absolute, precise} }

// Expiry is where and how a command gives a TTL. Its methods take that command's arguments.
type Expiry struct {
	form   ttlForm
	word   int // index of the command's name or option that sets the unit
	number int // index of the number
	// irregular marks a command with two TTLs or the wrong number of arguments. With leaves its unit alone, since changing that
	// could change how Redis answers the command.
	irregular bool
}

// Expiry finds the TTL in a command. For HGETEX and HSETEX that is the TTL of fields.
func (s *Spec) Expiry(args [][]byte) (found Expiry, timed bool) {
	if s.ttl.unit != 0 {
		return Expiry{form: s.ttl, number: 2, irregular: s.op == Replace && len(args) != 4}, true
	}
	for at, word := range s.Options(args) {
		if form, ok := ttlOptions[word]; ok {
			found, timed = Expiry{form, at, at + 1, timed}, true // Redis takes the last.
		}
	}
	return found, timed
}

// TakesTTL reports whether the command stores a whole string and accepts an appended TTL option. It is false with KEEPTTL.
func (s *Spec) TakesTTL(args [][]byte) bool {
	return s.op == Replace && s.Type == String && s.optionsAt > 0 && len(args) >= s.optionsAt && s.Option(args, "keepttl") == 0
}

// SharesTTL reports whether the command gives one TTL to several keys.
func (s *Spec) SharesTTL() bool { return s.optionsAt == behindKeys }

// Life returns the TTL that the command gives, counted from now, which may be negative. It reports false if the number is
// missing, malformed or above LongestTTL.
func (e Expiry) Life(args [][]byte) (time.Duration, bool) {
	if e.form.unit == 0 || e.number >= len(args) {
		return 0, false
	}
	n, ok := resp.ParseInt(args[e.number])
	if !ok || n > int64(2*LongestTTL/e.form.unit) {
		return 0, false
	}
	life := time.Duration(max(n, 0)) * e.form.unit
	if e.form.absolute {
		life -= time.Duration(time.Now().UnixNano())
	}
	return life, life <= LongestTTL
}

// Deletes reports whether the command may remove its key at once. An absolute time within the next second counts, since Redis's
// clock may be ahead of the proxy's.
func (e Expiry) Deletes(args [][]byte) bool {
	life, ok := e.Life(args)
	return ok && (life <= 0 || e.form.absolute && life <= time.Second)
}

// Renames reports whether a precise With changes the command's name, as from SETEX to PSETEX.
func (e Expiry) Renames() bool { return e.word == 0 && e.form.unit != time.Millisecond }

// With returns a copy of args with life as the TTL. With precise the unit becomes milliseconds, and otherwise life is rounded
// to the command's unit.
func (e Expiry) With(args [][]byte, life time.Duration, precise bool) [][]byte {
	args = slices.Clone(args)
	if e.form.absolute {
		life += time.Duration(time.Now().UnixNano())
	}
	unit := e.form.unit
	if precise && !e.irregular {
		args[e.word], unit = []byte(e.form.precise), time.Millisecond
	}
	n := (life + unit/2) / unit
	args[e.number] = strconv.AppendInt(nil, int64(max(n, 1)), 10)
	return args
}

// WithoutExpiry removes the options that set or clear a TTL from a GETEX or an INCREX. It reports false if Redis may refuse the
// original command, since removing the options could turn that error into a success.
func (s *Spec) WithoutExpiry(args [][]byte) (rest [][]byte, ok bool) {
	expiry, timed := s.Expiry(args)
	if timed && expiry.number < len(args) {
		n, _ := resp.ParseInt(args[expiry.number])
		ok = n > 0
	}
	if !ok && (timed || s.Option(args, "enx") != 0) {
		return nil, false
	}
	only, kept := "", 0
	for at, word := range s.Options(args) {
		_, withNumber := ttlOptions[word]
		sets := withNumber || word == "persist"
		// GETEX takes no other options, and allows the same TTL option to be repeated. INCREX takes others, and allows no
		// repeat.
		if sets && only != "" && (only != word || s.op == Increment) || !sets && s.op != Increment {
			return nil, false
		}
		if sets {
			only = word
		}
		if sets || word == "enx" {
			rest, kept = append(rest, args[kept:at]...), at+1
		}
		if withNumber {
			kept++
		}
	}
	return append(rest, args[kept:]...), true
}
