package backend

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// maxValueSize is the longest string that Redis accepts by default.
	maxValueSize = 512 << 20
	// memberSize is about what a member of a sorted set takes beside its name.
	memberSize = 64
)

// unfitError says that what a query returned cannot become a value. Asking again would not help.
type unfitError string

func (e unfitError) Error() string { return string(e) }

func unfit(format string, args ...any) error { return unfitError(fmt.Sprintf(format, args...)) }

// result turns rows into a value of one shape, as they arrive.
type result struct {
	shape   policy.Shape
	maxSize int
	columns []string
	rows    int

	out      bytes.Buffer
	null     bool // the one cell of a raw value is NULL
	fields   []Field
	members  []Member
	names    map[string]struct{} // of members
	elements int                 // the size of fields and members
}

func newResult(shape policy.Shape) *result { return &result{shape: shape, maxSize: maxValueSize} }

func (r *result) setColumns(names []string) error {
	r.columns = names
	switch {
	case len(names) == 0:
		return unfit("the query returns no columns: write a SELECT")
	case r.shape == policy.Raw && len(names) > 1:
		return unfit("the query returns %d columns, and as: raw takes one", len(names))
	case r.shape == policy.ZSet && len(names) != 2:
		return unfit("as: zset takes two columns, member and score, and the query returns %d", len(names))
	case r.shape == policy.ZSet && strings.EqualFold(names[0], "score"):
		return unfit("the query returns score first, and as: zset takes the member first: swap the columns")
	case r.shape == policy.ZSet:
		return nil
	}
	for i, name := range names {
		if slices.Contains(names[:i], name) {
			return unfit("the query returns two columns named %q: rename one with AS", name)
		}
	}
	return nil
}

func (r *result) hasRows() bool { return r.rows > 0 }

func (r *result) addRow(cells []cell) (err error) {
	if r.rows++; r.rows > 1 && r.shape != policy.Rows && r.shape != policy.ZSet {
		return unfit("the query returns more than one row, and as: %v takes one: add LIMIT 1, or use as: rows", r.shape)
	}
	switch r.shape {
	case policy.JSON:
		err = r.writeObject(cells)
	case policy.Rows:
		separator := byte(',')
		if r.rows == 1 {
			separator = '['
		}
		r.out.WriteByte(separator)
		err = r.writeObject(cells)
	case policy.Raw:
		r.null = cells[0].kind == nullKind
		r.out.Write(cells[0].bytes)
	case policy.Hash:
		r.addFields(cells)
	case policy.ZSet:
		err = r.addMember(cells[0], cells[1])
	}
	if err == nil && r.out.Len()+r.elements > r.maxSize {
		return unfit("the value is larger than %d MB, the most that the proxy stores", r.maxSize>>20)
	}
	return err
}

func (r *result) writeObject(cells []cell) error {
	separator := byte('{')
	for i, c := range cells {
		r.out.WriteByte(separator)
		separator = ','
		writeJSONString(&r.out, r.columns[i])
		r.out.WriteByte(':')
		if err := c.writeJSON(&r.out); err != nil {
			return unfit("column %q: %v", r.columns[i], err)
		}
	}
	r.out.WriteByte('}')
	return nil
}

func (r *result) addFields(cells []cell) {
	for i, c := range cells {
		if c.kind != nullKind {
			r.fields = append(r.fields, Field{r.columns[i], append([]byte{}, c.bytes...)})
			r.elements += len(c.bytes)
		}
	}
}

func (r *result) addMember(member, score cell) error {
	if member.kind == nullKind {
		return unfit("a member (column %q) is NULL: leave such rows out", r.columns[0])
	}
	name := string(member.bytes)
	if score.kind == nullKind {
		return unfit("the score of member %.64q is NULL: leave such rows out, or use COALESCE", name)
	}
	number, err := strconv.ParseFloat(string(score.bytes), 64)
	if err != nil || math.IsNaN(number) {
		return unfit("the score of member %.64q is %.64q, which is not a number that Redis can sort by", name, score.bytes)
	}
	if r.names == nil {
		r.names = map[string]struct{}{}
	}
	if r.names[name] = struct{}{}; len(r.names) == len(r.members) {
		return unfit("the query returns member %.64q twice: give each one row, with GROUP BY", name)
	}
	r.members = append(r.members, Member{name, number})
	r.elements += len(name) + memberSize
	return nil
}

// value may be called once.
func (r *result) value() (Value, error) {
	switch {
	case r.shape == policy.Rows && r.rows == 0:
		r.out.WriteString("[]")
	case r.shape == policy.Rows:
		r.out.WriteByte(']')
	case r.rows == 0, r.null, r.shape == policy.Hash && len(r.fields) == 0: // Redis has no empty hash
		return Value{}, ErrNotFound
	case r.shape == policy.Hash, r.shape == policy.ZSet:
		return Value{Fields: r.fields, Members: r.members}, nil
	case r.out.Len() == 0:
		return Value{Bytes: []byte{}}, nil
	}
	return Value{Bytes: r.out.Bytes()}, nil
}
