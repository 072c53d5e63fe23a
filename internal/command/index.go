package command

import (
	"math/bits"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// longestName is longer than the name of any command or subcommand.
const longestName = 48

// index is a hash table with linear probing that finds specs by name in any letter case. A Go map would need a lower-case copy
// of the name first, which for GET costs more than this whole lookup.
type index []indexEntry

type indexEntry struct {
	name string
	spec *Spec
}

func newIndex(specs map[string]*Spec) index {
	x := make(index, 2<<bits.Len(uint(len(specs))))
	for name, spec := range specs {
		at := x.home([]byte(name))
		for x[at].spec != nil {
			at = (at + 1) & (len(x) - 1)
		}
		x[at] = indexEntry{name, spec}
	}
	return x
}

func (x index) home(name []byte) int {
	hash := uint32(0)
	for _, c := range name {
		hash = hash*31 + uint32(c|0x20)
	}
	return int(hash*0x9e3779b1>>16) & (len(x) - 1)
}

func (x index) find(name []byte) *Spec {
	if len(name) > longestName {
		return nil
	}
	for at := x.home(name); x[at].spec != nil; at = (at + 1) & (len(x) - 1) {
		if e := &x[at]; len(e.name) == len(name) && resp.Is(name, e.name) {
			return e.spec
		}
	}
	return nil
}
