package sqlite

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend/internal/sqlconn"
	"github.com/cacheproxy/cacheproxy/policy"
)

// expressionIndexes lists the root pages of indexes on expressions. A query that uses an index on lower(name)
// ignores case, although its compiled program calls no function.
const expressionIndexes = `SELECT group_concat(s.rootpage) FROM sqlite_schema s, pragma_index_xinfo(s.name) c WHERE s.type = 'index' AND c.cid = -2`

// mayFold matches a step of a compiled program, as its opcode and operand P4, that may treat different texts as equal:
// a function, a virtual table, or a collation other than BINARY.
var mayFold = regexp.MustCompile(`(?i)^(Function|PureFunc|VOpen) |NOCASE|RTRIM`)

// ComparesBytes reports whether the query's compiled program has no step that could treat different texts as equal.
func (c *conn) ComparesBytes(ctx context.Context, query policy.Query) (bool, error) {
	// This also reads the schema anew if it has changed, which EXPLAIN does not.
	pages, err := c.QueryText(ctx, expressionIndexes)
	if err != nil {
		return false, err
	}
	sql, names := query.Trimmed().Bind(func(int, string) string { return "?" })
	args := make([]driver.NamedValue, len(names))
	for i := range args {
		args[i].Ordinal = i + 1
	}
	program, err := c.Driver.QueryContext(ctx, "EXPLAIN "+sql, args)
	if err != nil {
		return false, err
	}
	defer program.Close()
	step := make([]driver.Value, len(program.Columns()))
	for {
		if err := program.Next(step); errors.Is(err, io.EOF) {
			return true, nil
		} else if err != nil {
			return false, err
		}
		opcode, p2, p4 := fmt.Sprint(step[1]), fmt.Sprint(step[3]), string(sqlconn.PlainCell(step[5]).Bytes)
		opens := opcode == "OpenRead" || opcode == "ReopenIdx"
		if mayFold.MatchString(opcode+" "+p4) || opens && slices.Contains(strings.Split(pages, ","), p2) {
			return false, nil
		}
	}
}
