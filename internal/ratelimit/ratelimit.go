// Package ratelimit adds RATE.TAKE, which counts in Redis, so that all proxies share one limit.
package ratelimit

import (
	_ "embed"
	"strconv"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/recipe"
	"github.com/cacheproxy/cacheproxy/internal/resp"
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

// Limits is the feature.
type Limits struct {
	runner  recipe.Runner
	scripts map[policy.Algorithm]*recipe.Action
	takes   *prometheus.CounterVec
	rules   atomic.Pointer[recipe.Rules[rule]]
}

type rule struct {
	runner          recipe.Runner
	script          *recipe.Action
	settings        []string // the script's arguments behind the units
	burst           int64
	allowed, denied prometheus.Counter
}

// New returns the feature with no rules.
func New(env feature.Env) *Limits {
	plain := []string{"INCRBY"}
	return &Limits{
		runner: recipe.Runner{Redis: env.Redis},
		scripts: map[policy.Algorithm]*recipe.Action{
			policy.Fixed:   recipe.NewScript(plain, stateLua, fixedLua),
			policy.Sliding: recipe.NewScript(plain, recipe.Commit, recipe.Clock, stateLua, slidingLua),
			policy.Bucket:  recipe.NewScript(plain, recipe.Clock, stateLua, bucketLua),
		},
		takes: promauto.With(env.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "cacheproxy_rate_takes_total", Help: "RATE.TAKE commands, by whether they were allowed or denied.",
		}, []string{"rule", "outcome"}),
	}
}

// Configure implements feature.Feature.
func (l *Limits) Configure(cfg *policy.Config, _ *backend.Sources) {
	l.rules.Store(recipe.NewRules(cfg, policy.Limiting, l.newRule, nil))
}

func (l *Limits) newRule(settings *policy.Rule) *rule {
	limit := settings.Limit
	r := &rule{
		runner:   l.runner,
		script:   l.scripts[limit.Algorithm],
		settings: []string{strconv.Itoa(limit.Burst), recipe.Millis(limit.Per)},
		burst:    int64(limit.Burst),
		allowed:  l.takes.WithLabelValues(settings.Name, "allowed"),
		denied:   l.takes.WithLabelValues(settings.Name, "denied"),
	}
	if limit.Algorithm == policy.Bucket {
		units, millis := limit.Refill()
		r.settings = []string{r.settings[0], strconv.FormatInt(millis, 10), strconv.FormatInt(units, 10)}
	}
	return r
}

// Close implements feature.Feature.
func (*Limits) Close() {}

var commands = []recipe.Command[rule]{{Name: "rate.take", Least: 2, Most: 3, Run: (*rule).take}}

// Handle implements feature.Feature.
func (l *Limits) Handle(c feature.Client, cmd *feature.Command) bool {
	return cmd.Spec.Name == "" && l.rules.Load().Handle(c, cmd, commands)
}

func (r *rule) take(c feature.Client, args [][]byte) (failure []byte) {
	units := "1"
	if len(args) == 3 {
		// No wait would make room for more than the limit.
		if _, failure := recipe.Number("units", args[2], 1, r.burst); failure != nil {
			return failure
		}
		units = string(args[2])
	}
	r.runner.Send(c, r.script.Eval([]string{string(args[1])}, append([]string{units}, r.settings...)...), r.count)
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
