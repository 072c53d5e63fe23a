// Package ratelimit adds RATE.TAKE, which counts in Redis, so that all proxies share one limit.
package ratelimit

import (
	_ "embed"
	"strconv"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	//go:embed state.lua
	stateLua string
	//go:embed fixed.lua
	fixedLua string
	//go:embed sliding.lua
	slidingLua string
	//go:embed bucket.lua
	bucketLua string
)

var scripts = map[policy.Algorithm]*script.Action{
	policy.Fixed:  script.New("rate.fixed", "INCRBY", "TYPE LINDEX GET PTTL INCRBY SET PEXPIRE", stateLua, fixedLua),
	policy.Bucket: script.New("rate.bucket", "INCRBY", "TIME TYPE LINDEX GET SET", script.Clock, stateLua, bucketLua),
	policy.Sliding: script.New("rate.sliding", "INCRBY", "TIME TYPE LINDEX GET LLEN RPUSH LTRIM LSET PEXPIREAT DEL",
		script.Commit, script.Clock, stateLua, slidingLua),
}

// Needs returns the commands that a limit rule needs of Redis.
func Needs(limit *policy.Limit) []string { return script.Calls(scripts[limit.Algorithm]) }

// Limits is the feature.
type Limits struct {
	runner *script.Runner
	takes  func(...string) prometheus.Counter
	rules  atomic.Pointer[script.Rules[rule]]
}

type rule struct {
	runner          *script.Runner
	action          *script.Action
	settings        []string // the script's arguments that follow the units
	burst           int64
	allowed, denied prometheus.Counter
}

// New returns the feature with no rules.
func New(env feature.Env) *Limits {
	return &Limits{
		runner: script.NewRunner(env),
		takes:  env.Metrics.Counter("cacheproxy_rate_takes_total", "RATE.TAKE commands. outcome is allowed or denied.", "rule", "outcome"),
	}
}

// Configure implements feature.Service.
func (l *Limits) Configure(cfg *policy.Config, _ *source.Set) {
	l.rules.Store(script.NewRules(cfg, policy.Limiting, l.newRule, nil))
}

func (l *Limits) newRule(settings *policy.Rule) *rule {
	limit := settings.Limit
	r := &rule{
		runner:   l.runner,
		action:   scripts[limit.Algorithm],
		settings: []string{strconv.Itoa(limit.Burst), resp.Millis(limit.Per)},
		burst:    int64(limit.Burst),
		allowed:  l.takes(settings.Name, "allowed"),
		denied:   l.takes(settings.Name, "denied"),
	}
	if limit.Algorithm == policy.Bucket {
		units, millis := limit.Refill()
		r.settings = []string{r.settings[0], strconv.FormatInt(millis, 10), strconv.FormatInt(units, 10)}
	}
	return r
}

// Close implements feature.Service.
func (*Limits) Close() {}

var commands = []script.Command[rule]{{Name: "rate.take", MinArgs: 2, MaxArgs: 3, Run: (*rule).take}}

// Handle implements feature.Feature.
func (l *Limits) Handle(c feature.Client, cmd *feature.Command) bool {
	return cmd.Spec.Name == "" && l.rules.Load().Handle(c, cmd, commands)
}

func (r *rule) take(c feature.Client, args [][]byte) error {
	units := "1"
	if len(args) == 3 {
		// More units than the burst could never be allowed, however long the client waited.
		if _, err := script.Number("units", args[2], 1, r.burst); err != nil {
			return err
		}
		units = string(args[2])
	}
	r.runner.Send(c, r.action.Eval([]string{string(args[1])}, append([]string{units}, r.settings...)...), r.count)
	return nil
}

func (r *rule) count(reply []byte) []byte {
	first, _ := resp.Cut(resp.Contents(reply))
	if verdict, ok := resp.Int(first); verdict == 1 {
		r.allowed.Inc()
	} else if ok {
		r.denied.Inc()
	}
	return reply
}
