package maintain

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	_ "embed"
	"fmt"
	"regexp"
	"time"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	announcePause = 5 * time.Second
	// memberLife is how long a proxy that has crashed still counts as loading with its query.
	memberLife = 3 * announcePause
)

//go:embed ledger.lua
var ledgerLua string

var parameterSyntax = regexp.MustCompile(`<\w+:\w+>`)

// ledger is Redis's record of the queries that have loaded one family of keys. Values lie in Redis as they are, so none tells its own.
type ledger struct {
	db  int
	key string
}

// ledgerOf leaves out the names and types of the parameters, which may change along with the query.
func ledgerOf(rule *policy.Rule) ledger {
	sum := sha256.Sum256([]byte(rule.Prefix + parameterSyntax.ReplaceAllString(rule.Params.String(), "<>")))
	return ledger{rule.DB, fmt.Sprintf("%squeries:%x", policy.ReservedPrefix, sum[:8])}
}

// member is one proxy's place in a ledger, with one query.
type member struct {
	ledger
	digest, proxy string
}

// family is the rules that share a ledger. Mostly it is one.
type family []*policy.Rule

// members returns the family of each ledger that the configuration has a query for.
func (k Keys) members(proxy string) map[member]family {
	families := map[ledger]family{}
	for _, rule := range k.config.Rules {
		if rule.Load != nil && rule.Load.Source.Driver != policy.Custom {
			families[ledgerOf(rule)] = append(families[ledgerOf(rule)], rule)
		}
	}
	members := map[member]family{}
	for l, rules := range families {
		// Only what decides a value goes into the digest. A batch_query must give what the query does.
		deciding := *k.config
		deciding.Rules = nil
		for _, rule := range rules {
			load := *rule.Load
			load.BatchQuery = nil
			deciding.Rules = append(deciding.Rules, &policy.Rule{Params: rule.Params, Load: &load})
		}
		members[member{l, deciding.RulesHash(), proxy}] = rules
	}
	return members
}

// longestLife also covers the loads until a proxy next announces itself.
func (f family) longestLife() (life time.Duration) {
	for _, rule := range f {
		_, longest := rule.TTLRange()
		life = max(life, longest+rule.StaleFor, 2*rule.NegativeTTL)
	}
	return life + memberLife
}

// step is what a member tells its ledger. All but leave also say that it is loading with its query.
type step string

const (
	stay    step = "stay"
	claim   step = "claim"   // it has time to sweep
	settle  step = "settle"  // it has swept
	suspect step = "suspect" // a sweep is owed although no query has changed
	leave   step = "leave"
)

// ledgerState is what a ledger answers.
type ledgerState struct {
	mixed bool  // a proxy is loading with another query
	owed  int64 // names the sweep that is this member's to do, or is 0
}

func (k Keys) tell(ctx context.Context, m member, rules family, what step, owed int64) (ledgerState, error) {
	reply, err := k.redis.Own(m.db).Eval(ctx, ledgerLua, []string{m.key},
		m.digest+" "+m.proxy, memberLife.Milliseconds(), rules.longestLife().Milliseconds(), string(what), owed).Int64Slice()
	if err != nil {
		return ledgerState{}, err
	}
	mixed, owedNow := reply[0], reply[1]
	return ledgerState{mixed: mixed == 1, owed: owedNow}, nil
}

// suspect has some proxy compare every entry of a rule with the source. The rule may be of an earlier configuration.
func (k Keys) requestSweep(ctx context.Context, rule *policy.Rule) error {
	for m, rules := range k.members(rand.Text()) {
		if m.ledger == ledgerOf(rule) {
			_, err := k.tell(ctx, m, rules, suspect, 0)
			return err
		}
	}
	return nil
}
