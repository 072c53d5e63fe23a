package command

import (
	"errors"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// Parse builds a Table from a server's RESP2 reply to COMMAND.
func Parse(reply []byte) (*Table, error) {
	specs := map[string]*Spec{}
	for _, entry := range resp.Elements(reply) {
		if !parseEntry(entry, specs) {
			return nil, errors.New("the reply to COMMAND has no key specifications, which came with Redis 7")
		}
	}
	if len(specs) == 0 {
		return nil, errors.New("COMMAND was refused")
	}
	return newTable(specs), nil
}

func parseEntry(entry []byte, specs map[string]*Spec) bool {
	const name, flags, categories, keySpecs, subcommands = 0, 2, 6, 8, 9
	fields := resp.Elements(entry)
	if len(fields) <= subcommands {
		return false
	}
	spec := &Spec{Name: strings.ToLower(string(resp.Text(fields[name])))}
	specs[spec.Name] = spec
	for _, keySpec := range resp.Elements(fields[keySpecs]) {
		if r, ok := parseKeyRange(pairs(keySpec)); ok {
			spec.keys = append(spec.keys, r)
		}
		// SMOVE can create its destination, though Redis allows it when out of memory.
		if has := words(pairs(keySpec)["flags"]); has["RW"] && has["insert"] {
			spec.Flags |= Grows
		}
	}

	has, in := words(fields[flags]), words(fields[categories])
	for word, flag := range map[string]Flags{"write": Write, "denyoom": Grows, "blocking": Blocking, "module": Opaque | Slow} {
		if has[word] {
			spec.Flags |= flag
		}
	}
	if len(spec.keys) > 0 && (has["write"] || has["readonly"]) && !has["admin"] && !in["@connection"] {
		spec.Flags |= Shared
	}
	switch {
	case in["@string"] || in["@bitmap"]:
		spec.Type = String
	case in["@hash"]:
		spec.Type = Hash
	case in["@sortedset"] || in["@geo"]:
		spec.Type = SortedSet
	}
	if len(spec.keys) == 0 && !known(spec.Name) {
		spec.Flags |= Opaque
	}

	for _, sub := range resp.Elements(fields[subcommands]) {
		if !parseEntry(sub, specs) {
			return false
		}
	}
	return true
}

// known reports whether a command with no keys is listed in this package. Any other might leave state on its connection, and so
// is Opaque.
func known(name string) bool {
	parent, _, _ := strings.Cut(name, "|")
	return roles[name] != Ordinary || extraFlags[name] != 0 || stateless[name] || stateless[parent]
}

func parseKeyRange(spec map[string][]byte) (keyRange, bool) {
	number := func(reply []byte) int {
		n, _ := resp.Int(reply)
		return int(n)
	}
	begin, find := pairs(pairs(spec["begin_search"])["spec"]), pairs(pairs(spec["find_keys"])["spec"])
	r := keyRange{
		start:   number(begin["index"]) + number(begin["startfrom"]),
		keyword: strings.ToLower(string(resp.Text(begin["keyword"]))),
		last:    number(find["lastkey"]),
		step:    max(1, number(find["keystep"])),
		limit:   number(find["limit"]),
		counted: find["keynumidx"] != nil,
		countAt: number(find["keynumidx"]),
		firstAt: number(find["firstkey"]),
	}
	switch has := words(spec["flags"]); {
	case has["RM"]:
		r.access = Removes
	case has["OW"]:
		r.access = Overwrites
	case has["RW"]:
		r.access = Updates
	}
	return r, len(begin) > 0 && len(find) > 0
}

func pairs(reply []byte) map[string][]byte {
	all := map[string][]byte{}
	for fields := resp.Elements(reply); len(fields) >= 2; fields = fields[2:] {
		all[string(resp.Text(fields[0]))] = fields[1]
	}
	return all
}

func words(reply []byte) map[string]bool {
	all := map[string]bool{}
	for _, word := range resp.Elements(reply) {
		all[string(resp.Text(word))] = true
	}
	return all
}
