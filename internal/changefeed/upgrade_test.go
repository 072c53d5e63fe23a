package changefeed_test

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"
)

func versionOneHash(parts ...string) string {
	return fmt.Sprintf("%.6x", sha256.Sum256([]byte(strings.Join(parts, "\x00"))))
}

// The publication, the slot and the mark are made here as version 1 makes them, with none of today's code.
func TestFeedGoesOnFromWhatVersionOneLeft_sqlVersions(t *testing.T) {
	s := feedNew(t)
	s.exec(releasedPublication)
	version := s.ask(`SELECT concat_ws(' ', current_database(), oid, xmin,
		(SELECT string_agg(oid::text, ' ' ORDER BY oid) FROM pg_publication_rel)) FROM pg_publication`)
	slot := fmt.Sprintf("cacheproxy_%s_%s_%s", versionOneHash("ticks", "users"), versionOneHash("GROUP"), versionOneHash(version))
	position := []string{
		s.ask("SELECT lsn FROM pg_create_logical_replication_slot('" + slot + "', 'pgoutput')"),
		versionOneHash(s.ask("SELECT system_identifier FROM pg_control_system()"), "1", slot),
	}
	for _, table := range []string{"ticks", "users"} {
		position = append(position, versionOneHash(table, s.ask(`SELECT concat_ws(' ', attrelid, 'p', string_agg(xmin::text, ' ' ORDER BY attnum))
			FROM pg_attribute WHERE attrelid = '`+table+`'::regclass AND attnum > 0 GROUP BY attrelid`)))
	}
	err := s.store.Direct.HSet(t.Context(), "__cp:feed:a7679002c5c2cb6e", "group", "GROUP", "follower", "OLD", "count", 7, "position", strings.Join(position, " ")).Err()
	if err != nil {
		t.Fatal(err)
	}

	s.put("user:1", "user:2")
	s.exec("UPDATE users SET name = 'Eve' WHERE id = 1")
	s.start(feedUsers)
	s.awaitGone("user:1")
	s.kept("user:2")
	if slots := s.ask("SELECT string_agg(slot_name, ' ')" + feedSlots); slots != slot {
		t.Errorf("the slots are %s, want only %s", slots, slot)
	}
}
