package script

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// MaxExact is the largest whole number that a script can count to.
const MaxExact = 1<<53 - 1

// ErrSyntax is for an unknown, repeated or incomplete option.
var ErrSyntax = errors.New("syntax error")

// Command is a command that the proxy adds. R is the type in which its feature keeps a rule.
type Command[R any] struct {
	Name string // in lower case
	// MinArgs and MaxArgs count the command's name and its key too.
	MinArgs, MaxArgs int
	// Run either answers the client, or returns an error.
	Run func(rule *R, c feature.Client, args [][]byte) error
}

// Rules is the rules of one kind in one configuration.
type Rules[R any] struct {
	Config   *policy.Config
	kind     policy.Kind
	byIndex  []*R // nil for other kinds
	fallback *R   // for keys under no rule; nil if they need one
}

// NewRules calls build for each rule of the kind.
func NewRules[R any](cfg *policy.Config, kind policy.Kind, build func(*policy.Rule) *R, fallback *R) *Rules[R] {
	r := &Rules[R]{cfg, kind, make([]*R, len(cfg.Rules)), fallback}
	for i, rule := range cfg.Rules {
		if rule.Kind == kind {
			r.byIndex[i] = build(rule)
		}
	}
	return r
}

// Match returns the rule of this kind that key falls under, or nil.
func (r *Rules[R]) Match(db int, key []byte) *R {
	if rule := r.Config.Match(db, key); rule != nil {
		return r.byIndex[rule.Index]
	}
	return nil
}

var scriptSpec = &command.Spec{Flags: command.Shared | command.Write}

// Handle runs cmd if it is among commands, and reports whether it is.
func (r *Rules[R]) Handle(c feature.Client, cmd *feature.Command, commands []Command[R]) bool {
	for i := range commands {
		if added := &commands[i]; resp.Is(cmd.Args[0], added.Name) {
			cmd.Spec = scriptSpec
			if err := r.run(c, added, cmd.Args); err != nil {
				c.Reply(resp.Error(err))
			}
			return true
		}
	}
	return false
}

func (r *Rules[R]) run(c feature.Client, added *Command[R], args [][]byte) error {
	if len(args) < added.MinArgs || len(args) > added.MaxArgs {
		return fmt.Errorf("wrong number of arguments for '%s' command", added.Name)
	}
	switch rule := r.Config.Match(c.Identity().DB, args[1]); {
	case rule != nil && rule.Kind == r.kind:
		return added.Run(r.byIndex[rule.Index], c, args)
	case rule != nil:
		return fmt.Errorf("'%s' cannot use a key under the %v rule %s: choose another key, or give it a %v rule", added.Name, rule.Kind, rule.Name, r.kind)
	case bytes.HasPrefix(args[1], []byte(policy.ReservedPrefix)):
		return fmt.Errorf("keys under %s are the proxy's own", policy.ReservedPrefix)
	case r.fallback == nil:
		return fmt.Errorf("no %v rule covers this key", r.kind)
	}
	return added.Run(r.fallback, c, args)
}

// Number reads the argument that the command's syntax calls name.
func Number(name string, arg []byte, least, most int64) (n int64, err error) {
	n, ok := resp.ParseInt(arg)
	if !ok || n < least || n > most {
		return 0, fmt.Errorf("value is not an integer or out of range: %s must be from %d to %d", name, least, most)
	}
	return n, nil
}

// InMulti reports whether the client's commands are being queued.
func InMulti(c feature.Client) bool { return c.State()&feature.InMulti != 0 }
