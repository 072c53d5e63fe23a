package upstream

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// The lobby is a few connections on which Redis answers a client's handshake
// and questions about its rights. Each visit has one to itself and starts with
// RESET, so Redis judges the visitor as it would a client that has just connected.
const lobbySize = 4

var (
	resetCommand   = resp.Command("RESET")
	pingCommand    = resp.Command("PING")
	multiCommand   = resp.Command("MULTI")
	discardCommand = resp.Command("DISCARD")
)

type visit struct {
	conn    *Conn
	fresh   bool // the connection is new, and needs no RESET
	spoiled bool // the connection must not be used again
}

func (r *Redis) visit(use func(*visit) error) error {
	v := &visit{}
	select {
	case v.conn = <-r.lobby:
	default:
		select {
		case v.conn = <-r.lobby:
		case <-time.After(r.timeout):
			return notSent(fmt.Errorf("no answer within %v", r.timeout))
		}
	}
	if v.fresh = v.conn == nil || v.conn.Dead(); v.fresh {
		v.conn = r.OpenUnchecked("", Identity{Protocol: 2}, nil)
	}
	err := use(v)
	if v.spoiled {
		v.conn.Close()
	}
	r.lobby <- v.conn
	return err
}

// try runs command as a new client would that has sent greeting.
func (v *visit) try(greeting [][]byte, command []byte) ([]byte, error) {
	commands := slices.Concat([][]byte{resetCommand}, greeting, [][]byte{command})
	var replies [][]byte
	// Redis 8 sends no reply to a wrong password while an earlier reply is waiting to be written.
	if bytes.Contains(bytes.ToLower(commands[1]), []byte("auth")) {
		replies, _ = v.conn.Do(resetCommand)
		commands = commands[1:]
	}
	rest, err := v.conn.Do(commands...)
	replies = append(replies, rest...)
	if resp.IsError(replies[0]) {
		// A server that has no RESET serves one visit per connection.
		v.spoiled = true
		if err == nil && !v.fresh {
			err = errors.New("cannot check the client: " + string(resp.Text(replies[0])))
		}
	}
	reply := replies[len(replies)-1]
	if resp.HasCode(reply, "ERR Protocol error") {
		v.spoiled = true
	}
	if err == nil {
		err = greetingError(resp.FirstError(replies[1 : len(replies)-1]))
	}
	return reply, err
}

// Try returns Redis's reply to a handshake command from a client in the given state. Nobody may change it.
//
// Clients that connect in a crowd mostly ask the same. Those that do so before
// the question is sent share its answer, which is thus never older than they are.
func (r *Redis) Try(identity Identity, labels Labels, command []byte) ([]byte, error) {
	greeting := identity.greeting(labels)
	question := string(bytes.Join(greeting, nil)) + string(command)
	answer, err, _ := r.unasked.Do(question, func() (any, error) {
		var reply []byte
		err := r.visit(func(v *visit) (err error) {
			r.unasked.Forget(question)
			reply, err = v.try(greeting, command)
			return err
		})
		return reply, err
	})
	return answer.([]byte), err
}

// TryAnonymously returns Redis's reply to any command from a client that has
// not logged in, when NeedsPassword has said that Redis will refuse it.
func (r *Redis) TryAnonymously(command []byte) (reply []byte, err error) {
	err = r.visit(func(v *visit) error {
		reply, err = v.try(nil, command)
		v.spoiled = v.spoiled || !resp.IsError(reply)
		return err
	})
	return reply, err
}

// NeedsPassword reports whether Redis would, right now, make a new client log in.
func (r *Redis) NeedsPassword() (bool, error) {
	reply, err := r.Try(Identity{Protocol: 2}, Labels{}, pingCommand)
	return resp.HasCode(reply, "NOAUTH"), err
}

// Refusal asks whether Redis's access rules allow a command to a user, without
// running it. It returns nil if they do, and else the error reply for the client.
func (r *Redis) Refusal(who *Identity, command []byte) []byte {
	login := who.Login
	if refusal, ok := r.dryRun(login, command); ok {
		if refusal != nil {
			return refusal
		}
		// DRYRUN goes by the user's name. Only a live connection shows that the login has not been revoked.
		if reply := r.Do(Identity{Login: login, Protocol: 2}, helloCommand)[0]; resp.IsOwnError(reply) || resp.IsRefusal(reply) {
			return reply
		}
		return nil
	}
	var refusal []byte
	err := r.visit(func(v *visit) error {
		// The command follows only once MULTI is accepted. Otherwise it would run.
		reply, err := v.try(Identity{Login: login, Protocol: 2}.greeting(Labels{}), multiCommand)
		if err != nil {
			return err
		}
		if resp.IsError(reply) {
			return errors.New("cannot check the client's access: allow MULTI to its user, or ACL DRYRUN to the proxy's")
		}
		replies, err := v.conn.Do(command, discardCommand)
		// Redis counts the arguments before it looks at access.
		if resp.IsRefusal(replies[0]) || resp.HasCode(replies[0], "ERR wrong number") {
			refusal = replies[0]
		}
		return err
	})
	if err != nil {
		return resp.Error(err)
	}
	return refusal
}

// dryRun asks by ACL DRYRUN, which also works for users who may not use MULTI, if the proxy's own user may use it.
func (r *Redis) dryRun(login Login, command []byte) (refusal []byte, ok bool) {
	if r.noDryRun.Load() {
		return nil, false
	}
	user := "default"
	if login.Given {
		user = login.User
	}
	args, _ := resp.Args(command, nil)
	verdict, err := r.Own(r.options.DB).Do(context.Background(), Args([]string{"ACL", "DRYRUN", user}, args)...).Text()
	switch {
	case err != nil:
		if redis.HasErrorPrefix(err, "NOPERM") || redis.HasErrorPrefix(err, "NOAUTH") || redis.HasErrorPrefix(err, "unknown") {
			r.noDryRun.Store(true)
		}
		return nil, false
	case verdict == "OK":
		return nil, true
	}
	return redcon.AppendError(nil, "NOPERM "+verdict), true
}
