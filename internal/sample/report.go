package sample

import (
	"cmp"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/shape"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Report is what has been seen of the keys that no rule covers.
type Report struct {
	Watched  time.Duration
	Whole    bool     // nothing went unseen, so the counts are exact
	Families []Family // the most read first
}

// Family is the keys of one database and shape that play one role.
type Family struct {
	DB    int
	Shape shape.Shape
	Role  Role
	Tally
	// Keys are some of them, for trying rules on. They may be secrets, and must not leave the process.
	Keys []string
}

// Report sums up the traffic since the start, without the keys that cfg has a rule or a bypass for.
func (s *Sampler) Report(cfg *policy.Config) Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drainLocked()
	report := Report{Watched: time.Since(s.started), Whole: !s.partial.Load() && !s.keys.dropped}
	for k, records := range s.keys.byFamily() {
		if records = slices.DeleteFunc(records, func(r *record) bool { return covers(cfg, r.key) }); len(records) == 0 {
			continue
		}
		f := Family{DB: k.db, Shape: k.shape, Role: k.role}
		f.ExpireTogether = expireTogether(records)
		for _, r := range records {
			f.Add(&r.Tally)
			f.Keys = append(f.Keys, r.name)
		}
		if f.Role == Cache {
			f.Role = cmp.Or(roleByName(f.Shape), f.role())
		}
		report.Families = append(report.Families, f)
	}
	slices.SortFunc(report.Families, func(a, b Family) int {
		return cmp.Or(cmp.Compare(b.Reads, a.Reads), cmp.Compare(a.Shape, b.Shape), cmp.Compare(a.DB, b.DB), cmp.Compare(b.Role, a.Role))
	})
	return report
}

func covers(cfg *policy.Config, k key) bool {
	return slices.ContainsFunc(cfg.Explain(k.db, []byte(k.name)), func(c policy.Candidate) bool {
		return c.Outcome == policy.Won || c.Outcome == policy.Bypassed
	})
}
