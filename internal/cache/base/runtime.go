// Package base holds what read-through and cache-aside rules have in common at run time.
package base

import (
	"log/slog"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Runtime is a cache rule with the services that it uses. A test replaces Now and Random to make a run repeatable.
type Runtime struct {
	*policy.Rule
	Stats  Stats
	Due    *DueTimes      // nil if the rule refreshes nothing
	Tasks  *feature.Tasks // ends when the proxy shuts down, and not when a client leaves
	Log    *slog.Logger
	Now    func() time.Time
	Random Random

	warnings stats.Throttle
}

// Random makes a rule's random choices.
type Random interface {
	// Token returns a text that nobody else will draw.
	Token() string
	EntryTTL() time.Duration
	NegativeEntryTTL() time.Duration
}

// SystemRandom is the Random of a running proxy.
type SystemRandom struct{ *policy.Rule }

// Token implements Random. A token need only be unique, not secret, and every miss draws one, so it comes from the fast generator.
func (SystemRandom) Token() string {
	var text [26]byte
	return string(strconv.AppendUint(strconv.AppendUint(text[:0], rand.Uint64(), 32), rand.Uint64(), 32))
}

// EntryLife draws how long a new entry stays in Redis.
func (r *Runtime) EntryLife() time.Duration { return r.Random.EntryTTL() + r.StaleFor }

// Warn logs at most once a second. It never names a key, which may be a secret.
func (r *Runtime) Warn(message string, err error) {
	r.warnings.Warn(r.Log, message, "rule", r.Name, "error", err)
}
