package script

import (
	"bytes"
	"net"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

// While a Cluster moves a slot, Redis runs a command with several keys only on a node that has them all,
// and a script's companions are often absent. So the script is sent again, declaring only its first key.
//
//   - If that key is still on the old node, the script runs there. It can reach only keys that exist there,
//     and it reads each key that it needs before it writes any, so it either finishes or changes nothing.
//   - Otherwise it runs on the new node, where it can reach every key of the slot. The companions that the old
//     node still has are moved first. None can appear there afterwards, since that node creates no keys.
//
// The application's own key is never moved: it would be lost if the operator called the migration off.
const (
	// migrationPatience is how long a command waits for a running migration to move its keys. After that it fails, having changed nothing.
	migrationPatience = 250 * time.Millisecond
	migrationPause    = 10 * time.Millisecond
	// migrateTimeout bounds how long MIGRATE may block the old node for an answer from the new one.
	migrateTimeout = time.Second
)

var errMigrating = resp.Errorf("the key's slot is being moved, and neither node has all that the command needs; " +
	"the command was not run: try again when the move is complete")

// onTryAgain is the upstream.TryAgainHandler. It returns nil for any command but a script that was made by New.
func (r *Runner) onTryAgain(raw []byte) func(upstream.Identity) []byte {
	args, _ := resp.Args(raw, nil)
	if len(args) < 4 || string(args[0]) != "EVAL" || bySource[string(args[1])] == nil {
		return nil
	}
	return func(who upstream.Identity) []byte {
		return r.InMovingSlot(raw, func(node string, commands ...[]byte) [][]byte { return r.redis.DoOn(node, who, commands...) })
	}
}

// InMovingSlot runs a request whose slot a Cluster may be moving, and returns the script's reply.
// do sends commands to one node. Its last call is the one that ran the script, if any did.
func (r *Runner) InMovingSlot(raw []byte, do func(node string, commands ...[]byte) [][]byte) []byte {
	args, _ := resp.Args(raw, nil)
	count, _ := resp.ParseInt(args[2]) // Redis has checked it.
	key, companions := args[3], args[4:3+count]
	args[1] = append([]byte("local KEYS = {KEYS[1]} for i = 2, "+string(args[2])+" do KEYS[i] = table.remove(ARGV, 1) end "), args[1]...)
	args[2] = []byte("1")
	oneKey := resp.AppendCommand(nil, args...)

	for end := time.Now().Add(migrationPatience); ; time.Sleep(migrationPause) {
		node := r.redis.PrimaryOf(key)
		reply := do(node, oneKey)[0]
		importer, redirected := r.redis.Redirection(node, reply)
		if importer != "" && r.moveCompanions(node, importer, companions) {
			reply = do(importer, resp.Asking, oneKey)[1]
			_, redirected = r.redis.Redirection(importer, reply)
		}
		if !redirected && !outOfReach(reply) {
			return reply
		}
		if time.Now().After(end) {
			return errMigrating
		}
	}
}

// outOfReach reports whether a script has stopped at a key that its node does not have.
func outOfReach(reply []byte) bool {
	return resp.IsError(reply) && bytes.Contains(reply, []byte("access a non local key"))
}

// moveCompanions moves, with MIGRATE, those of the proxy's own keys that are still on the node from. It reports whether none is left there.
func (r *Runner) moveCompanions(from, to string, companions [][]byte) bool {
	own := r.redis.OwnIdentity(0, 2)
	host, port, _ := net.SplitHostPort(to)
	for _, companion := range companions {
		name := string(companion)
		if !strings.HasPrefix(name, command.ReservedPrefix) {
			return false // A client has sent the script with keys of its own choice.
		}
		reply := r.redis.DoOn(from, own, resp.Command("EXISTS", name))[0]
		if importer, _ := r.redis.Redirection(from, reply); importer == to {
			continue
		}
		if n, _ := resp.Int(reply); n != 1 {
			return false
		}
		migrate := []string{"MIGRATE", host, port, name, "0", resp.Millis(migrateTimeout), "REPLACE"}
		if own.Given {
			migrate = append(migrate, "AUTH2", own.User, own.Password)
		}
		if resp.IsError(r.redis.DoOn(from, own, resp.Command(migrate...))[0]) {
			return false
		}
	}
	return true
}
