package postgres

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pglogrepl"

	"github.com/cacheproxy/cacheproxy/backend"
)

// position spells the LSN, the stream's history, a hash of each table's definition, and the writers (see writerTag).
// It is stored in Redis, so parts may only be added.
func (s *stream) position(lsn pglogrepl.LSN) backend.Position {
	return backend.Position(strings.Join(slices.Concat([]string{lsn.String(), s.history}, s.catalog.shapes, s.writers), " "))
}

func lsnOf(p backend.Position) pglogrepl.LSN {
	text, _, _ := strings.Cut(string(p), " ")
	lsn, _ := pglogrepl.ParseLSN(text) // 0 if there is none, which is before every slot
	return lsn
}

// coverGap outdates a table's rules unless the slot will send every change to it after the given position.
// republished says that the slot is older than the publication's version.
func (s *stream) coverGap(ctx context.Context, after backend.Position, end pglogrepl.LSN, republished bool) (err error) {
	parts := strings.Fields(string(after))
	continues := s.feed.recovery != skipAhead && slices.Contains(parts, s.history) && s.reached <= lsnOf(after) && lsnOf(after) <= end
	for _, t := range s.feed.triggers {
		if !continues {
			s.clear(t, "the slot, the publication or the server is new, or changes since the position in Redis cannot be read")
		} else if !slices.Contains(parts, s.catalog.shapes[slices.Index(s.feed.tables, t.Table)]) {
			s.clear(t, t.Table+" has been altered")
		}
	}
	if continues {
		s.writers = slices.DeleteFunc(parts, func(part string) bool { return !strings.HasPrefix(part, writerTag) })
		return nil
	}
	s.progress.caughtUp = time.Now() // no earlier commit matters once the rules are cleared
	if republished || s.catalog.standbys != "" {
		s.writers, err = s.readWriters(ctx)
	}
	return err
}

func (s *stream) clear(t backend.Trigger, cause string) {
	s.clears = append(s.clears, backend.Change{Rule: t.Rule, Committed: time.Now(), Cause: cause})
}
