package command

import (
	"bytes"
	"iter"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Op is what a command does to a key, in the terms that a cache needs.
type Op uint8

// The order matters, because callers compare ranges. The reads come first, then the writes, then the commands that name no key.
// The ops from GetValue to GetHash fetch a cached value.
const (
	Unlisted  Op = iota // the table lacks the command, so a write may have done anything
	Read                // any read that is not named below
	GetValue            // answers a whole string, so nil proves that the key is absent
	GetValues           // the same for each of several keys
	GetField
	GetFields
	GetHash
	GetRank // answers 0 for the first member, so 0 does not suggest an absent key
	Exists

	Replace   // stores a whole value
	SetFields // stores fields of a hash
	Modify    // changes a part of a value
	Increment
	Delete
	MayDelete // deletes on a condition, as a lock's release does
	Expire
	Persist
	ExpireFields // makes a hash lose fields later
	RunScript

	ListKeys
	ScanKeys
	RandomKey
	Flush         // removes or replaces keys wholesale
	FlushDatabase // the same, in the connection's database only
	ChangeRights
)

// Reads reports whether op is a read of a key.
func (op Op) Reads() bool { return Read <= op && op <= Exists }

// meaning is what a server's reply to COMMAND does not say about a command.
type meaning struct {
	op         Op
	Repeatable bool    // a read's reply depends only on its key's value, so it may have a local copy
	HidesKeys  bool    // a write can reach keys that its key positions do not show
	ifAbsent   bool    // the command stores only if the key is absent, as SETNX does
	optionsAt  int     // index of the first option; 0 if none matters
	databaseAt int     // index of the database that the key moves to
	ttl        ttlForm // the form of the second argument, if that is a TTL
	increment  incrementForm
}

// behindKeys is the optionsAt of a command whose options follow a counted list of keys.
const behindKeys = -1

// Op returns what the command does, whatever its arguments are.
func (s *Spec) Op() Op { return s.op }

// OpOn returns what the command does to one of its keys, given its arguments and the access that Keys reports for that key.
func (s *Spec) OpOn(args [][]byte, access Access) Op {
	switch {
	case !s.Is(Write):
		return s.op
	case access == Reads:
		return Read
	case s.op == Unlisted:
		return Unlisted
	}
	expiry, timed := s.Expiry(args)
	switch {
	case timed && s.Type == Hash:
		return ExpireFields
	case timed && expiry.Deletes(args) && (s.op == Expire || s.op == GetValue):
		return MayDelete
	case access == Overwrites:
		return Replace
	case s.op == Delete && s.optionsAt > 0 && len(args) > s.optionsAt:
		return MayDelete
	case s.increment.result != "" && s.op == Modify && s.Option(args, "incr") != 0:
		return Increment
	}
	return s.op
}

// OnlyReads reports whether the command can be shared and has no effect that another client could see.
func (s *Spec) OnlyReads() bool {
	return s.Flags&(Shared|Write|Script) == Shared && !strings.HasSuffix(s.Name, "publish")
}

// IfAbsent reports whether a write stores only if its key is absent, as SET NX does when it takes a lock.
func (s *Spec) IfAbsent(args [][]byte) bool {
	return s.ifAbsent || s.op == Replace && s.Option(args, "nx") != 0
}

// MayRenew reports whether a write stores a whole value only under XX or a comparison such as IFEQ, as the renewal of a lock does.
func (s *Spec) MayRenew(args [][]byte) bool {
	for _, word := range s.Options(args) {
		if s.op == Replace && (word == "xx" || strings.HasPrefix(word, "if")) {
			return true
		}
	}
	return false
}

// Arrival returns the target database and key of a MOVE, or of a COPY with the option DB.
func (s *Spec) Arrival(args [][]byte) (db int, key []byte, ok bool) {
	keyAt, dbAt := 1, s.databaseAt
	for at, word := range s.Options(args) {
		if word == "db" {
			keyAt, dbAt = 2, at+1
		}
	}
	if dbAt == 0 || dbAt >= len(args) {
		return 0, nil, false
	}
	n, ok := resp.ParseInt(args[dbAt])
	return int(n), args[keyAt], ok
}

// optionsWithValue are the options that take the next argument as their value, among the commands that have an optionsAt.
var optionsWithValue = byName(map[bool]string{
	true: "ex px exat pxat ifeq ifne ifdeq ifdne byint byfloat lbound ubound db match count type slot",
})

// sortedSetOptions are ZADD's. Any other word there is its first score.
var sortedSetOptions = byName(map[bool]string{true: "nx xx gt lt ch incr"})

// Options yields the index and lower-case name of each option.
func (s *Spec) Options(args [][]byte) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		at := s.optionsAt
		if at == behindKeys {
			at = 0
			if first, last := s.keys[0].locate(args); first <= last {
				at = last + 2
			}
		}
		for ; at > 0 && at < len(args); at++ {
			word, _, _ := strings.Cut(strings.ToLower(string(args[at])), "\x00") // Redis ignores anything after a NUL.
			if s.Type == SortedSet && !sortedSetOptions[word] || !yield(at, word) {
				return
			}
			switch {
			case optionsWithValue[word]:
				at++
			case word == "fields" && at+1 < len(args):
				// Redis 8 also accepts options after the fields, so skip the fields. In a command that stores, each has a value
				// too.
				count, _ := resp.ParseInt(args[at+1])
				width := 1
				if s.op == SetFields {
					width = 2
				}
				at += 1 + width*int(min(max(count, 0), int64(len(args))))
			}
		}
	}
}

// Option returns the index of an option, or 0. Of several it returns the last, which is the one that Redis takes.
func (s *Spec) Option(args [][]byte, want string) (index int) {
	for at, word := range s.Options(args) {
		if word == want {
			index = at
		}
	}
	return index
}

// incrementForm says where an increment's parts are. A negative index counts from the end.
type incrementForm struct {
	result string // the read that gives the new value
	member int    // index of the field or member; 0 for a string
	amount int    // index of the amount; 0 if no argument always holds it
	zero   string // the amount that changes nothing
	pair   bool   // the amount is an option, and the reply is the new value and the amount
}

// Addition describes a command whose Op is Increment. It shares no memory with the command's arguments.
type Addition struct {
	// Result is the read that gives the new value.
	Result [][]byte
	// Neutral is the command with an amount that changes nothing.
	Neutral [][]byte
	// Amount is nil unless the reply is a pair of the new value and the amount, as INCREX's is.
	Amount []byte
}

// Addition describes an increment with these arguments, which must include the key.
func (s *Spec) Addition(args [][]byte) Addition {
	form, neutral := s.increment, make([][]byte, len(args))
	for i, arg := range args {
		neutral[i] = bytes.Clone(arg)
	}
	index := func(at int) int { return min((at+len(args))%len(args), len(args)-1) }
	key, zero := neutral[1], []byte("0")
	a := Addition{Result: [][]byte{[]byte(form.result), key}, Neutral: neutral}
	if form.member != 0 {
		a.Result = append(a.Result, neutral[index(form.member)])
	}
	switch {
	case form.pair:
		a.Amount, a.Neutral = []byte("1"), [][]byte{neutral[0], key, []byte("BYINT"), zero}
		if at := max(s.Option(args, "byint"), s.Option(args, "byfloat")); at != 0 && at+1 < len(args) {
			a.Amount, a.Neutral[2] = neutral[at+1], neutral[at]
		}
	case form.amount == 0 && len(args) == 2:
		a.Neutral = [][]byte{[]byte("INCRBY"), key, zero}
	case form.amount != 0 && index(form.amount) > 1:
		a.Neutral[index(form.amount)] = []byte(form.zero)
	}
	return a
}
