package sample

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/shape"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	keptHot = 256
	// smoothing is the share of a key's rate that is replaced each second.
	smoothing = 0.2
	// A key is forgotten below minRate, one command in ten seconds.
	minRate = 0.1
)

type keyRate struct{ rate, thisSecond float64 }

type hotKeys map[key]keyRate

func (h hotKeys) add(k key, commands float64) {
	counted := h[k]
	counted.thisSecond += commands
	h[k] = counted
}

func (h hotKeys) endSecond() {
	for k, old := range h {
		if rate := old.rate + smoothing*(old.thisSecond-old.rate); rate < minRate {
			delete(h, k)
		} else {
			h[k] = keyRate{rate: rate}
		}
	}
	if len(h) > keptHot {
		for _, k := range h.hottest()[keptHot:] {
			delete(h, k)
		}
	}
}

func (h hotKeys) hottest() []key {
	return slices.SortedFunc(maps.Keys(h), func(a, b key) int {
		return cmp.Or(cmp.Compare(h[b].rate, h[a].rate), cmp.Compare(a.hash, b.hash))
	})
}

// HotKey is one of the keys that get the most commands.
type HotKey struct {
	// Name is the key itself if its rule says that the key is a cache. Any other key may be a secret, so Name is then its shape.
	Name string  `json:"name"`
	DB   int     `json:"db"`
	Rule string  `json:"rule"` // the name of the key's rule, or empty if Name is a shape
	Rate float64 `json:"rate"` // commands a second, over about the last five
}

// Hot returns up to n keys, the hottest first.
func (s *Sampler) Hot(cfg *policy.Config, n int) (hot []HotKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := s.hot.hottest()
	names := make([]string, len(keys))
	for i, k := range keys {
		names[i] = k.name
	}
	var shapes shape.Shapes
	for _, k := range keys[:min(n, len(keys))] {
		h := HotKey{DB: k.db, Rate: s.hot[k].rate}
		if h.Rate == 0 {
			break // Its first second has not ended.
		}
		// A name that was cut short may fit a rule that the whole name does not.
		rule := cfg.Match(k.db, []byte(k.name))
		if rule != nil && isCache(cfg, rule) && len(k.name) < maxName {
			h.Name, h.Rule = printable(k.name), rule.Name
		} else {
			if shapes == nil {
				shapes = s.keys.shapes(names...)
			}
			// With few keys, the shape may hide even the rule's prefix. That prefix is no secret, so the rule's name is shown instead.
			if h.Name = string(shapes[k.name]); rule != nil && rule.Kind.Caches() && !strings.HasPrefix(h.Name, rule.Prefix) {
				h.Name = rule.Name
			}
		}
		hot = append(hot, h)
	}
	return hot
}

// isCache reports whether a rule declares its keys to be a cache. A bare prefix does not: it may cover sessions and codes too.
func isCache(cfg *policy.Config, rule *policy.Rule) bool {
	return rule.Kind == policy.ReadThrough || rule.Kind == policy.CacheAside && (rule.Recomputable || cfg.Invalidates(rule))
}

// Reveal is Hot with every key's own name, which may be a secret. A long name is cut short.
func (s *Sampler) Reveal(n int) (hot []HotKey) {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := s.hot.hottest()
	for _, k := range keys[:min(n, len(keys))] {
		hot = append(hot, HotKey{Name: k.name, DB: k.db, Rate: s.hot[k].rate})
	}
	return hot
}

func printable(name string) string {
	if utf8.ValidString(name) && !strings.ContainsFunc(name, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return name
	}
	return strconv.Quote(name)
}
