package mysql

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/cacheproxy/cacheproxy/backend"
)

// logOffset is a place in one server's binary log.
type logOffset struct {
	file   string
	offset uint64
}

func parseOffset(file, offset string) logOffset {
	n, _ := strconv.ParseUint(offset, 10, 64) // 0 is before every event
	return logOffset{file, n}
}

// before orders files by their numbers, which outgrow their six digits.
func (o logOffset) before(other logOffset) bool {
	return cmp.Or(cmp.Compare(len(o.file), len(other.file)), cmp.Compare(o.file, other.file), cmp.Compare(o.offset, other.offset)) < 0
}

// boundary is an offset between two transactions, where a stream can start. The zero boundary is none.
type boundary struct {
	logOffset
	fileCreated uint32 // tells the file from one of the same name after a reset of the log or a restore
}

// position is what a backend.Position spells.
type position struct {
	boundary
	server  string // a hash of its identity
	catalog string // a hash of the tables' definitions
}

// positionFormat is stored in Redis, so it is fixed.
const positionFormat = "%q %d %d %s %s"

func (p position) text() backend.Position {
	if p.file == "" {
		return ""
	}
	return backend.Position(fmt.Sprintf(positionFormat, p.file, p.offset, p.fileCreated, p.server, p.catalog))
}

// parsePosition returns the zero position for any other text, such as another database's.
func parsePosition(text backend.Position) (p position) {
	if _, err := fmt.Sscanf(string(text), positionFormat, &p.file, &p.offset, &p.fileCreated, &p.server, &p.catalog); err != nil {
		return position{}
	}
	return p
}
