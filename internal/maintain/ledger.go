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

// ledger is a hash in Redis that records which query each proxy uses for one family of keys, and whether a sweep is owed. It is needed
// because a cached value is stored bare, with nothing that says which query loaded it.
type ledger struct {
	db  int
	key string
}

// ledgerOf returns a rule's ledger. Its name leaves out the names and types of the rule's parameters, since those may change along
// with the query.
func ledgerOf(rule *policy.Rule) ledger {
	sum := sha256.Sum256([]byte(rule.Prefix + parameterSyntax.ReplaceAllString(rule.Params.String(), "<>")))
	return ledger{rule.DB, fmt.Sprintf("%squeries:%x", policy.ReservedPrefix, sum[:8])}
}

// member is one proxy's entry in a ledger. digest is the hash of the query that the proxy loads with.
type member struct {
	ledger
	digest, proxy string
}

// family is the rules that share a ledger. Usually there is only one.
type family []*policy.Rule

// members returns this proxy's entry in each ledger, with the rules that the entry stands for. A custom loader has no query to hash,
// and so no ledger.
func (k Keys) members(proxy string) map[member]family {
	families := map[ledger]family{}
	for _, rule := range k.config.Rules {
		if rule.Load != nil && rule.Load.Source.Driver != policy.Custom {
			families[ledgerOf(rule)] = append(families[ledgerOf(rule)], rule)
		}
	}
	members := map[member]family{}
	for l, rules := range families {
		// The digest covers only what decides a value: params, the query, `as` and the source's name. A batch_query must give what the
		// query does, so it is left out. So are the source's URL and the values of ${NAME}, which may be secrets and may differ
		// between proxies. A change of those, or of a view, therefore starts no sweep.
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

// longestLife is how long an entry of these rules may stay cached, including one that is loaded just before the proxy's entry in the
// ledger expires.
func (f family) longestLife() (life time.Duration) {
	for _, rule := range f {
		_, longest := rule.TTLRange()
		life = max(life, longest+rule.StaleFor, 2*rule.NegativeTTL)
	}
	return life + memberLife
}

// step is what a member tells its ledger. Every step but leave also renews the member's entry.
type step string

const (
	stay    step = "stay"
	claim   step = "claim"   // the member is free to run a sweep
	settle  step = "settle"  // the member has completed its sweep
	suspect step = "suspect" // a sweep is owed although no query has changed
	leave   step = "leave"
)

// ledgerState is a ledger's answer to a step.
type ledgerState struct {
	mixed bool  // a proxy is loading with another query
	owed  int64 // identifies the sweep that this member must run, or is 0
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

// requestSweep makes one proxy of the fleet compare every entry of a rule with the source. The rule may belong to an earlier
// configuration.
func (k Keys) requestSweep(ctx context.Context, rule *policy.Rule) error {
	for m, rules := range k.members(rand.Text()) {
		if m.ledger == ledgerOf(rule) {
			_, err := k.tell(ctx, m, rules, suspect, 0)
			return err
		}
	}
	return nil
}
