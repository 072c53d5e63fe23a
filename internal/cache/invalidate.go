package cache

import (
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// invalidate deletes keys on the proxy's own connection, and voids their loads. It returns an error reply if it fails.
func (s *ruleset) invalidate(db int, keys [][]byte) (failure []byte) {
	commands := make([][]byte, 0, len(keys))
	var targets []target
	for _, key := range keys {
		r := s.match(db, key)
		if r == nil {
			commands = append(commands, resp.Command("UNLINK", string(key)))
			continue
		}
		if r.LateFillTTL > 0 {
			commands = append(commands, r.lateCommand(lateDelete, key))
		}
		// One command takes both, so no fill can come between.
		commands = append(commands, resp.Command("UNLINK", string(key), companion(key)))
		targets = append(targets, target{r, key})
	}
	failure = s.run(db, commands)
	for _, t := range targets {
		t.rule.stats.invalidations.Inc()
		t.rule.written(t.key)
	}
	return failure
}
