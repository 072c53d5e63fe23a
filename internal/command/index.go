package command

import (
	"math/bits"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// longestName is more than any command's or subcommand's name has.
const longestName = 48

// index finds specs by name in any letter case. A map would need a copy in
// lower case first, which for GET costs more than all of this.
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
