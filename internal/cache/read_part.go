package cache

import (
	"slices"
	"sync/atomic"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Redis answers a read of an absent field or member as it does a read of an absent key. To tell them apart in one round
// trip, the read is bracketed: sent between two PEXPIRETIMEs. If they agree, one entry was there throughout. That makes
// a hit dearer, so it is done only for the kinds of read that have lately found nothing in a key that was there.

const (
	// After a read that may have missed only a field or member, trialBrackets reads of its kind are bracketed to find out.
	trialBrackets = 4
	// Each bracket that shows the key to be there earns its kind of read bracketsEarned more, up to maxBrackets.
	bracketsEarned, maxBrackets = 32, 256
)

var pexpiretimeWord = []byte("PEXPIRETIME")

// bracketCredits counts how many more reads of each kind are bracketed. A race between two changes only loses one.
type bracketCredits [64]atomic.Int32

// of returns the counter for a kind of read. Each field of a hash is a kind of its own, since some are always there and others seldom.
func (b *bracketCredits) of(spec *command.Spec, args [][]byte) *atomic.Int32 {
	if spec.Type != command.Hash || len(args) < 3 {
		return &b[0]
	}
	return &b[feature.KeyOf(args[2])>>1%feature.Key(len(b))]
}

// brackets reports whether a read of one key is to be bracketed.
func (r *rule) brackets(c feature.Client, cmd *feature.Command, key []byte) bool {
	if op := cmd.Spec.Op(); op == command.GetValue || op == command.GetHash || c.State() != 0 {
		return false
	}
	credit := r.credits.of(cmd.Spec, cmd.Args)
	if credit.Load() <= 0 {
		return false
	}
	credit.Add(-1)
	return r.allows(c.Identity(), "PEXPIRETIME", cmd.Raw, resp.AppendCommand(nil, pexpiretimeWord, key))
}

// bracket returns a request whose hook is a readHook, with a PEXPIRETIME on each side.
func bracket(request feature.Request, key []byte) feature.Request {
	probe := resp.AppendCommand(nil, pexpiretimeWord, key)
	request.Raw, request.Extra = slices.Concat(probe, request.Raw, probe), request.Extra+2
	return request
}

// unbracket returns the replies between the outer two, and whether those show that the key was there all the while.
// A key with no TTL shows nothing, as it may have been deleted and written again.
func unbracket(replies []byte) (inner []byte, present bool) {
	before, inner := resp.Cut(replies)
	var after []byte
	for rest := inner; len(rest) > 0; {
		after, rest = resp.Cut(rest)
	}
	deadline, _ := resp.Int(before)
	return inner[:len(inner)-len(after)], deadline > 0 && string(before) == string(after)
}

// noteAbsence updates the credits after a reply that looks like that for an absent key. present says that a bracket has shown the key to be there.
func (r *rule) noteAbsence(request []byte, bracketed, present bool) {
	var buf [8][]byte
	credit := r.credits.of(r.set.parse(request, buf[:0]))
	switch now := credit.Load(); {
	case present:
		credit.Store(min(now+bracketsEarned, maxBrackets))
	case !bracketed && now < trialBrackets:
		credit.Store(trialBrackets)
	}
}
