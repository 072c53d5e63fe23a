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
		commands = append(commands, unlinkCommands(key)...)
		targets = append(targets, target{r, key})
	}
	failure = s.run(db, commands)
	for _, key := range keys {
		s.journal.Note(db, s.config.Match(db, key), key)
	}
	for _, t := range targets {
		t.rule.stats.invalidations.Inc()
		t.rule.written(t.key)
	}
	return failure
}

// unlinkCommands delete a key and void its load. The lease goes first, so that no fill can follow the key's delete.
// They are two because a Cluster that is moving the slot may have the keys on different nodes.
func unlinkCommands(key []byte) [][]byte {
	return [][]byte{resp.Command("UNLINK", companion(key)), resp.Command("UNLINK", string(key))}
}
