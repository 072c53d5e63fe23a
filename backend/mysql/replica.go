package mysql

import (
	"context"
	"errors"
)

// logsReplicated reports whether the log has the changes that the server takes from another.
func (s *server) logsReplicated() bool {
	return s.variables["log_slave_updates"] == "ON" || s.variables["log_replica_updates"] == "ON"
}

// unlogged returns text that changes with each transaction that MariaDB replicates without logging it.
// It is empty if there has been none.
func (s *server) unlogged() string {
	if s.logsReplicated() {
		return ""
	}
	return s.variables["gtid_slave_pos"]
}

// replicatesUnlogged reports whether the server is applying changes that its log will lack. A replica need not be
// read-only, and SHOW REPLICA STATUS would take one more privilege.
func (s *server) replicatesUnlogged(ctx context.Context, conn *session) (bool, error) {
	if s.logsReplicated() {
		return false, nil
	}
	thread, err := conn.value(ctx, "SELECT id FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon'")
	return thread != "", err
}

// checkReplication ends a stream whose server has replicated changes without logging them, if only for a moment.
func (s *stream) checkReplication(ctx context.Context) error {
	if s.feed.server.logsReplicated() {
		return nil
	}
	now, err := readVariables(ctx, s.conn)
	if err != nil {
		return err
	}
	replicates, err := now.replicatesUnlogged(ctx, s.conn)
	if replicates || now.unlogged() != s.feed.server.unlogged() {
		s.feed.skipAhead = true
		return errors.New("the server has begun to replicate changes that it does not log")
	}
	return err
}
