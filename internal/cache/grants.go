package cache

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// grantLife is how long Redis's word on a user's rights is used to choose a way
// of writing. It gives no access: Redis still checks each command.
const grantLife = 5 * time.Second

// grant is a question of the form "may this user do this to this rule's keys".
type grant struct {
	user string
	rule *rule
	what string
}

type grantAnswer struct {
	allowed bool
	asked   time.Time
}

// allows reports whether who may run commands like the samples, for which what is a name.
func (r *rule) allows(who *upstream.Identity, what string, samples ...[]byte) bool {
	question := grant{who.User, r, what}
	if known, ok := r.set.grants.Load(question); ok && time.Since(known.(grantAnswer).asked) < grantLife {
		return known.(grantAnswer).allowed
	}
	for _, sample := range samples {
		if refusal := r.set.redis.Refusal(who, sample); refusal != nil {
			if !resp.IsOwnError(refusal) {
				r.set.grants.Store(question, grantAnswer{false, time.Now()})
			}
			return false
		}
	}
	r.set.grants.Store(question, grantAnswer{true, time.Now()})
	return true
}
