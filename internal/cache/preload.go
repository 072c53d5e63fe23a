package cache

import (
	"bytes"
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// preloadRounds is how often a key that will not stay cached is loaded for a command that needs it in Redis.
const preloadRounds = 3

var errNotKept = errors.New("the key was loaded, but Redis does not keep it: it is out of memory, or the key is written without pause")

// input is a read-through key that a command needs to find in Redis.
type input struct {
	rule  *rule
	key   []byte
	at    int                  // among the command's arguments
	found *readthrough.Outcome // what load has found
}

type inputs []input

func (s *ruleset) inputsOf(c feature.Client, cmd *feature.Command) (all inputs) {
	for at, access := range cmd.Spec.Keys(cmd.Args) {
		if access != command.Reads && !cmd.Spec.Op().Reads() {
			continue
		}
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.through != nil && r.covers(cmd.Spec) {
			all = append(all, input{rule: r, key: bytes.Clone(cmd.Args[at]), at: at})
		}
	}
	return all
}

// load brings the keys into Redis, and returns an error if it cannot.
// Unless mustStay, a key that is voided or refused is no failure.
func (all inputs) load(clientID int, mustStay bool) error {
	return each(len(all), func(i int) error {
		in := &all[i]
		for range preloadRounds {
			loader, inForce := in.rule.loader(in.key)
			in.found = loader.Resolve(in.key, loader.Now(), clientID)
			if in.found.Err != nil {
				return in.found.Err
			}
			if in.found.Stored {
				loader.RefreshIfDue(in.key)
			}
			// Where a reload has removed the rule, the command sees the key as Redis has it.
			if in.found.Stored || in.found.Missing || !mustStay || !inForce {
				return nil
			}
		}
		return errNotKept
	})
}

// replacedIn returns an error if the open transaction has replaced or dropped one of the keys.
// A plain read of such a key is answered from the source after EXEC (readStep). That is impossible for a command that combines keys.
func (all inputs) replacedIn(c feature.Client) error {
	for _, in := range all {
		if c.Transaction().Replaced(feature.KeyOf(in.key)) {
			return errors.New("this command needs a read-through key that the transaction has deleted or replaced; send it after EXEC")
		}
	}
	return nil
}

// preload loads what a command reads before it is sent, if the client may send it.
func (s *ruleset) preload(c feature.Client, cmd *feature.Command) error {
	all := s.inputsOf(c, cmd)
	if len(all) == 0 {
		return nil
	}
	if err := c.Drain(); err != nil {
		return err
	}
	if err := s.acl.Check(c.Identity(), cmd.Raw); err != nil {
		return err
	}
	return all.load(c.Peer().ID, true)
}

// watch loads keys before they are watched, since a fill afterwards would abort the transaction.
func (s *ruleset) watch(c feature.Client, cmd *feature.Command) {
	_ = c.Drain() // Behind a lost write, the WATCH is not sent.
	var readable inputs
	for _, in := range s.inputsOf(c, cmd) {
		read := resp.Command(typeReads[in.rule.valueType], string(in.key))
		if s.acl.Check(c.Identity(), read) == nil {
			readable = append(readable, in)
		}
	}
	if err := readable.load(c.Peer().ID, false); err != nil {
		c.Transaction().FailExec(err)
	}
	c.Send(feature.Request{Raw: cmd.Raw})
}

var typeReads = map[command.Type]string{command.String: "GET", command.Hash: "HGETALL", command.SortedSet: "ZCARD"}

// queueRead adds a read to the client's transaction.
func (s *ruleset) queueRead(c feature.Client, cmd *feature.Command) {
	if op := cmd.Spec.Op(); op != command.GetValues && op != command.Exists && countKeys(cmd.Spec, cmd.Args) > 1 {
		if err := s.inputsOf(c, cmd).replacedIn(c); err != nil {
			c.Reply(resp.Error(err))
			return
		}
	}
	c.Transaction().Queue(s.readStep(c, cmd))
}

func countKeys(spec *command.Spec, args [][]byte) (n int) {
	for range spec.Keys(args) {
		n++
	}
	return n
}

// readStep is a read inside MULTI. Its keys are loaded just before EXEC.
//
// If it finds nothing all the same, its key may have been deleted since. The
// answer then comes straight from the source: Redis may by now hold what the
// same transaction wrote later.
func (s *ruleset) readStep(c feature.Client, cmd *feature.Command) feature.Step {
	noteMisses := s.noteMisses(c, cmd)
	step := feature.Step{Raw: cmd.Raw, After: noteMisses}
	all, op, clientID := s.inputsOf(c, cmd), cmd.Spec.Op(), c.Peer().ID
	if len(all) == 0 {
		return step
	}
	mendable := op == command.GetValues || countKeys(cmd.Spec, cmd.Args) == 1
	step.Load = func() error { return all.load(clientID, !mendable) }
	if !mendable {
		return step
	}
	who := newRequester(clientID, c.Identity(), c.State())
	args, _ := resp.Args(bytes.Clone(cmd.Raw), nil)
	step.After = func(reply []byte, _ [][]byte) []byte {
		if reply == nil || resp.IsError(reply) {
			return reply
		}
		if noteMisses != nil {
			if reply = noteMisses(reply, nil); resp.IsError(reply) {
				return reply
			}
		}
		switch op {
		case command.GetValue:
			reply = all[0].mendValue(who, reply)
		case command.GetValues:
			values := resp.Elements(reply)
			if err := each(len(all), func(i int) error {
				at := all[i].at - 1
				values[at] = all[i].mendValue(who, values[at])
				return resp.Err(values[at])
			}); err != nil {
				return resp.Error(err)
			}
			reply = resp.Array(values)
		default:
			reply = all[0].mend(who, args, reply)
		}
		return append(slices.Clip(reply), who.notices...)
	}
	return step
}

// mendValue replaces the nil that a GET or MGET got inside a transaction with the source's value.
func (in input) mendValue(who *requester, value []byte) []byte {
	if !resp.IsNull(value) {
		return value
	}
	out := in.found
	if !out.Missing {
		out = in.rule.through.Query(in.key)
	}
	return in.rule.value(who, in.key, out)
}

// mend is mendValue for any other read of one key.
func (in input) mend(who *requester, args [][]byte, reply []byte) []byte {
	r := in.rule
	if !looksAbsent(reply) || in.found.Missing || in.found.Stored && r.deadline(in.key) == in.found.Deadline {
		return reply
	}
	if mended := r.reread(who, *who.identity, in.key, args, r.through.Query(in.key)); mended != nil {
		return mended
	}
	return reply
}
