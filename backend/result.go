package backend

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/policy"
)

// maxValueSize is the longest string that Redis accepts by default.
const maxValueSize = 512 << 20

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
	null    bool // the one cell of a raw value is NULL
	out     bytes.Buffer
}

func newResult(shape policy.Shape) *result { return &result{shape: shape, maxSize: maxValueSize} }

func (r *result) setColumns(names []string) error {
	if len(names) == 0 {
		return unfit("the query returns no columns: write a SELECT")
	}
	if r.shape == policy.Raw && len(names) > 1 {
		return unfit("the query returns %d columns, and as: raw takes one", len(names))
	}
	for i, name := range names {
		if slices.Contains(names[:i], name) {
			return unfit("the query returns two columns named %q: rename one with AS", name)
		}
	}
	r.columns = names
	return nil
}

// addRow does not keep cells or their bytes.
func (r *result) addRow(cells []cell) error {
	if r.rows++; r.rows > 1 && r.shape != policy.Rows {
		return unfit("the query returns more than one row, and as: %v takes one: add LIMIT 1, or use as: rows", r.shape)
	}
	switch {
	case r.shape == policy.Raw:
		r.null = cells[0].kind == nullKind
		r.out.Write(cells[0].bytes)
	case r.rows > 1:
		r.out.WriteByte(',')
	case r.shape == policy.Rows:
		r.out.WriteByte('[')
	}
	if r.shape != policy.Raw {
		if err := r.writeObject(cells); err != nil {
			return err
		}
	}
	if r.out.Len() > r.maxSize {
		return unfit("the value is larger than %d MB, the most that Redis stores", r.maxSize>>20)
	}
	return nil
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

func (r *result) value() (Value, error) {
	switch {
	case r.shape == policy.Rows && r.rows == 0:
		r.out.WriteString("[]")
	case r.shape == policy.Rows:
		r.out.WriteByte(']')
	case r.rows == 0 || r.null:
		return Value{}, ErrNotFound
	case r.out.Len() == 0:
		return Value{Bytes: []byte{}}, nil
	}
	return Value{Bytes: r.out.Bytes()}, nil
}
