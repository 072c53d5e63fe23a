package rollback

import (
	"context"
	"crypto/rand"
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// answerPatience is how long an open connection may be silent. Its host may have been replaced, so a new connection is then tried.
const answerPatience = 250 * time.Millisecond

var (
	infoCommand = resp.Command("INFO", "server", "replication")

	errStarting = errors.New("Redis is not ready for writes yet") //nolint:staticcheck // Redis is a name
	errUnmapped = errors.New("the slot map does not name the promoted node yet")
)

// node is what a Watch knows of one address of a primary. turn is the lock for its other fields.
type node struct {
	name    string
	turn    chan struct{}
	conn    *upstream.Conn
	connID  string
	server  *server   // nil until it has answered as a primary
	began   time.Time // when the last finished check began
	settled Serial    // the Keeper's latest write at the last check that succeeded
	stored  time.Time // when its counter was last written
	reaped  time.Time // when other proxies' pinned counters were last checked
}

// due reports whether a node needs a check, and none is running.
func (n *node) due(latest Serial) bool {
	select {
	case n.turn <- struct{}{}:
		defer func() { <-n.turn }()
		return n.settled != latest || n.conn == nil || n.conn.Dead() || time.Since(n.began) >= idlePoll
	default:
		return false
	}
}

// server is what a Redis says of itself.
//
// A primary's writes form a history, named by a replication ID. A restart or a promotion starts a new one.
type server struct {
	process  string // empty if INFO is refused
	history  string
	replica  bool
	promoted bool   // its history began in another
	starting bool   // it cannot show its keys yet
	counter  Serial // 0 if it has none
}

func parseServer(info, counter []byte) server {
	fields := map[string]string{}
	for line := range strings.Lines(string(resp.Text(info))) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields[name] = value
	}
	branchedAt, _ := strconv.ParseInt(fields["second_repl_offset"], 10, 64)
	count, _ := parseCounter(string(resp.Text(counter)))
	return server{
		process: fields["run_id"], history: fields["master_replid"], replica: fields["role"] == "slave",
		promoted: branchedAt > 0, starting: isStarting(counter), counter: count,
	}
}

func isStarting(reply []byte) bool {
	return resp.HasCode(reply, "LOADING") || resp.HasCode(reply, "CLUSTERDOWN The cluster is down")
}

// continues reports whether s has every write that old had. The replication ID alone cannot tell, since a running primary also takes a new
// ID when it gains its first replica or loses its last.
func (s server) continues(old server) bool {
	return s.history == old.history || s.process != "" && s.process == old.process && !s.promoted
}

// identify asks the node what server it is. It uses the open connection, or a new one if that is dead, slow or leads to a replica.
func (w *Watch) identify(ctx context.Context, n *node, counter string) (server, error) {
	if n.conn != nil && !n.conn.Dead() {
		impatient, cancel := context.WithTimeout(ctx, answerPatience)
		defer cancel()
		if s, err := w.ask(impatient, n, counter); !n.conn.Dead() && !s.replica {
			return s, err
		}
		n.conn.Close()
	}
	n.conn, n.connID = w.redis.OpenUnchecked(n.name, w.redis.OwnIdentity(w.db, 2), nil), rand.Text()
	return w.ask(ctx, n, counter)
}

func (w *Watch) ask(ctx context.Context, n *node, counter string) (server, error) {
	defer context.AfterFunc(ctx, n.conn.Close)()
	replies, err := n.conn.Do(infoCommand, w.readCommand(counter))
	if info := replies[0]; err != nil || resp.IsError(info) && !resp.IsRefusal(info) && !resp.HasCode(info, "ERR unknown") {
		return server{}, resp.Err(replies...)
	}
	s := parseServer(replies[0], replies[1])
	if s.history == "" || s.process == "" {
		w.warnOnce.Do(func() {
			w.log.Warn("Redis does not show its replication ID to INFO, so each lost connection is taken for a restart")
		})
		// Only a connection that has lasted is known to lead to the same server.
		s.history, s.process = n.connID, ""
	}
	return s, nil
}
