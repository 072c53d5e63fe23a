package backend

import "bytes"

// Row is a changed row, as far as the database's log tells it. Each version holds the values of
// [Trigger.RowColumns], by name. Old is nil for an INSERT, and New for a DELETE.
type Row struct{ Old, New map[string]RowValue }

// RowValue is a column in one version of a row. The zero RowValue is one that the log lacks.
type RowValue struct {
	Kind ValueKind
	Text string
}

// ValueKind says what the log tells of a value.
type ValueKind int

// The kinds of value.
const (
	MissingValue   ValueKind = iota // it may be anything
	UnchangedValue                  // the log lacks it, but says that the UPDATE left it as it was
	NullValue
	TextValue   // Text is the value as the database prints it
	OpaqueValue // Text serves only to compare it with the row's other version
)

// RowColumns returns the columns whose values a feed must give to [Trigger.Changes].
func (t Trigger) RowColumns() []string {
	if t.Key == nil {
		return nil
	}
	return t.Key.Names()
}

// Changes returns what a changed row outdates. The feed sets Committed.
func (t Trigger) Changes(row Row) (changes []Change) {
	for _, version := range []map[string]RowValue{row.Old, row.New} {
		if version == nil {
			continue
		}
		key, known := t.rowKey(version)
		if !known {
			return []Change{{Rule: t.Rule}}
		}
		if key != nil && (changes == nil || !bytes.Equal(key, changes[0].Key)) {
			changes = append(changes, Change{Rule: t.Rule, Key: key})
		}
	}
	return changes
}

// rowKey returns nil if one of the key's columns is NULL. known is false if the version does not tell its key.
func (t Trigger) rowKey(version map[string]RowValue) (key []byte, known bool) {
	if t.Key == nil {
		return nil, false
	}
	known, null := true, false
	key = t.Key.Expand(func(name string) string {
		value := version[name]
		known, null = known && value.Kind == TextValue, null || value.Kind == NullValue
		return value.Text
	})
	if null {
		return nil, true
	}
	return key, known
}
