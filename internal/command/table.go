package command

import (
	"bytes"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Table finds a command's Spec. It never changes.
type Table struct {
	specs index
}

// unknown stands for a command that the table lacks. It assumes the worst: that the command changes every argument as a key.
var unknown = &Spec{Flags: Opaque | Slow | Write, keys: []keyRange{{access: Updates, start: 1, last: -1, step: 1}}}

// garbled stands for a name with a NUL in it. Depending on a hash, Redis sometimes runs the command before the NUL and
// sometimes refuses it.
var garbled = &Spec{Role: Garbled}

// Lookup returns the Spec for a command, never nil. It does not allocate.
func (t *Table) Lookup(args [][]byte) *Spec {
	spec := t.specs.find(args[0])
	switch {
	case spec == nil:
		return unlessGarbled(unknown, args[0])
	case spec.unblocked != nil && !slices.ContainsFunc(args, func(arg []byte) bool { return resp.Is(arg, "block") }):
		return spec.unblocked
	case spec.subcommands == nil || len(args) < 2:
		return spec
	}
	if sub := spec.subcommands.find(args[1]); sub != nil {
		return sub
	}
	return unlessGarbled(spec.subcommands.find(nil), args[1])
}

// Find is Lookup for an encoded command, which it also splits.
func (t *Table) Find(request []byte) (*Spec, [][]byte) {
	args, _ := resp.Args(request, nil)
	return t.Lookup(args), args
}

func unlessGarbled(spec *Spec, name []byte) *Spec {
	if bytes.IndexByte(name, 0) >= 0 {
		return garbled
	}
	return spec
}

// newTable completes the specs from a server or from the built-in list with this package's roles, flags and meanings.
func newTable(specs map[string]*Spec) *Table {
	named := func(name string) *Spec {
		if specs[name] == nil {
			specs[name] = &Spec{Name: name}
		}
		return specs[name]
	}
	for name, flags := range extraFlags {
		named(name).Flags |= flags
	}
	for name, role := range roles {
		named(name).Role = role
	}
	// Redis's key specifications cannot express where SORT stores.
	named("sort").keys = meanings()["sort"].keys
	for name, spec := range specs {
		spec.meaning = meanings()[name].meaning
	}

	commands, families := map[string]*Spec{}, map[*Spec]map[string]*Spec{}
	for name, spec := range specs {
		parentName, sub, isSub := strings.Cut(name, "|")
		parent := named(parentName)
		commands[parentName] = parent
		if !isSub {
			continue
		}
		if families[parent] == nil {
			families[parent] = map[string]*Spec{"": {Name: parentName, Flags: Opaque | Slow}}
		}
		families[parent][sub] = spec
	}
	for parent, family := range families {
		parent.subcommands = newIndex(family)
	}
	for _, spec := range specs {
		parentName, _, _ := strings.Cut(spec.Name, "|")
		if role := roles[parentName]; role != Ordinary {
			spec.Role = role
			if other := families[spec][""]; other != nil {
				other.Role = role
			}
		}
		if spec.Role != Ordinary || spec.Is(Blocking|Slow) {
			spec.Flags &^= Shared
		}
	}
	for _, name := range []string{"xread", "xreadgroup"} {
		if spec := specs[name]; spec != nil {
			spec.unblocked = &Spec{Name: name, Flags: spec.Flags&^Blocking | Shared, keys: spec.keys, meaning: spec.meaning}
		}
	}
	return &Table{newIndex(commands)}
}
