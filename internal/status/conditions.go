package status

import (
	"fmt"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
)

// condition describes how to find one kind of problem in the metrics. It mirrors an alert of deploy/alerts.yaml, but holds at once,
// without the alert's `for` delay.
type condition struct {
	alert    string
	critical bool
	about    string // what the metric's subjects are: rule, source, feed, redis, or nothing
	title    string // NAME stands for the subject
	// If lingers is set, metric is a counter, and the condition holds for that long after the counter has grown. Otherwise metric is a
	// gauge, and the condition holds while the gauge is above 0.
	metric  string
	lingers time.Duration
	logged  string // a word in the message of the log line that has the cause
	advice  string
	follows []string // as in Problem
	// refine, unless nil, adds details that the metric lacks. It returns false if there is no problem after all.
	refine func(m *Monitor, subject string, p *Problem) bool
}

var conditions = []condition{
	{alert: "CacheproxyRedisUnanswered", critical: true, about: "redis", title: "Redis leaves commands unanswered",
		metric: "redis_errors_total", lingers: recoveredAfter, logged: "connection to Redis", follows: []string{redisCheck, primaryCheck}},
	{alert: "CacheproxySourceRejecting", critical: true, about: "source", title: "Loads from NAME are turned down",
		metric: "source_rejected_total", lingers: recoveredAfter, advice: "A queue is full, or a breaker is open.", refine: followsItsRules},
	{alert: "CacheproxyFeedLagging", critical: true, about: "feed", title: "The change feed of NAME is over 30 s behind",
		metric: "feed_lag_seconds", advice: "Reads may be stale.", refine: lagsFar},
	{alert: "CacheproxySalesLost", critical: true, about: "redis", title: "Redis has lost sales", metric: "stock_withdrawn_keys",
		logged: "lost sales", advice: "Takes are refused until each key is set anew. The log names the keys."},
	{alert: "CacheproxySalesRejected", critical: true, about: "rule", title: "SQL has rejected sales of NAME",
		metric: "stock_records_total/rejected", lingers: time.Hour, advice: "They are set aside in Redis with their errors, under __cp:rejected*."},
	{alert: "CacheproxySalesDelayed", about: "rule", title: "Sales of NAME are not reaching SQL",
		metric: "stock_record_errors_total", lingers: time.Minute, logged: "cannot record"},
	{alert: "CacheproxyMissesRefused", critical: true, about: "rule", title: "Misses of NAME get errors, since max_loads are running", metric: "refused_misses_total", lingers: recoveredAfter,
		advice: "Raise max_loads if the database can take more, or hold if the clients can wait longer."},
	{alert: "CacheproxyFillsRefused", about: "rule", title: "Redis refuses to store NAME",
		metric: "refused_fills_total", lingers: recoveredAfter, logged: "refused", follows: []string{redisCheck, writesCheck}},
	{alert: "CacheproxyHoldTooShort", about: "rule", title: "Loads of NAME outlast hold",
		metric: "slow_loads_total", lingers: 5 * time.Minute, refine: namesAHold},
	{alert: "CacheproxyStaleKeys", about: "rule", title: "The audit has found stale keys of NAME",
		metric: "audits_total/stale", lingers: time.Hour, advice: "They were repaired. cacheproxy audit finds any others."},
	{about: "rule", title: "NAME denies most calls", metric: "rate_takes_total/denied", lingers: time.Minute, refine: deniesMost},
	{alert: "CacheproxyClientsCutOff", title: "Clients were disconnected at limits.NAME", metric: "limit_exceeded_total", lingers: 10 * time.Minute},
	{alert: "CacheproxyReloadFailing", title: "The last reload failed", metric: "reload_failing",
		logged: "not reloaded", advice: "The previous configuration stays in force."},
	{alert: "CacheproxyRestartPending", title: "A changed setting waits for a restart", metric: "restart_pending", refine: namesTheSettings},
}

func (m *Monitor) find(c condition) (found []Problem) {
	h := &m.history
	metric, _, _ := strings.Cut(c.metric, "/")
	for _, subject := range h.subjects(metric) {
		p := Problem{
			id: metric + " " + subject, Title: strings.Replace(c.title, "NAME", subject, 1), Critical: c.critical,
			Subject: strings.TrimSpace(c.about + " " + subject), Detail: c.advice, follows: c.follows, lingers: c.lingers,
		}
		holds := h.last(0).of(subject).gauge(c.metric) > 0
		if c.lingers > 0 {
			p.last = h.grewAt(c.metric, subject)
			holds = h.now.time.Sub(p.last) < c.lingers
			p.Detail = strings.TrimSpace(howMany(h, c.metric, subject, max(c.lingers, time.Minute)) + " " + c.advice)
		}
		if holds && (c.refine == nil || c.refine(m, subject, &p)) {
			p.Cause = m.proxy.Causes.latest(subject, c.logged)
			found = append(found, p)
		}
	}
	return found
}

func howMany(h *history, counter, subject string, length time.Duration) string {
	return fmt.Sprintf("%s in the last %.0f min.", whole(h.last(length).of(subject).count(counter)), length.Minutes())
}

// followsItsRules marks rejected loads as an effect of the failing loads of the source's rules, whose problem shows the cause.
func followsItsRules(m *Monitor, source string, p *Problem) bool {
	for _, rule := range m.proxy.Config().Rules {
		if rule.Load != nil && rule.Load.Source.Name == source {
			p.follows = append(p.follows, loadsID(rule))
		}
	}
	return true
}

func lagsFar(m *Monitor, source string, _ *Problem) bool {
	return m.history.last(0).of(source).gauge("feed_lag_seconds") > 30
}

// namesAHold advises a hold that fits the slowest shared load. A reload resets the shapes' tallies, so it also ends the problem until
// a load outlasts the new hold.
func namesAHold(m *Monitor, name string, p *Problem) bool {
	var all aside.Tally
	for _, rule := range m.proxy.Config().Rules {
		if rule.Name == name {
			for _, tally := range m.proxy.Cache.Shapes(rule) {
				all.Add(tally)
			}
		}
	}
	advice := longerHold(all.SlowestShared)
	p.Detail = advice.Text + " " + advice.Setting
	return all.SlowestShared > 0
}

func deniesMost(m *Monitor, rule string, _ *Problem) bool {
	minute := m.history.last(time.Minute).of(rule)
	return minute.count("rate_takes_total/denied") > minute.count("rate_takes_total/allowed")
}

func namesTheSettings(m *Monitor, _ string, p *Problem) bool {
	p.Detail = "Not yet in force: " + strings.Join(m.proxy.NeedingRestart(), ", ") + "."
	return true
}
