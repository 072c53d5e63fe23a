package backend

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
)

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

// KeyColumns returns the columns that say which keys a row outdates.
func (t Trigger) KeyColumns() []string {
	switch {
	case t.Lookup != nil:
		return t.Lookup.Names()
	case t.Key != nil:
		return t.Key.Names()
	}
	return nil
}

// RowColumns returns the columns whose values a feed must give to [Trigger.Changes], each once.
func (t Trigger) RowColumns() []string {
	columns := t.KeyColumns()
	for _, name := range t.Columns {
		if !slices.Contains(columns, name) {
			columns = append(columns, name)
		}
	}
	return columns
}

// Changes returns what a changed row outdates. The feed sets Committed.
func (t Trigger) Changes(row Row) (changes []Change) {
	keyColumns := t.KeyColumns()
	versions := []map[string]RowValue{row.Old, row.New}
	if row.Old != nil && row.New != nil && row.Keeps(keyColumns...) {
		if t.Columns != nil && row.Keeps(t.Columns...) {
			return nil
		}
		versions = versions[:1]
	}
	for _, version := range versions {
		if version == nil {
			continue
		}
		var null, unknown bool
		for _, name := range keyColumns {
			kind := version[name].Kind
			null, unknown = null || kind == NullValue, unknown || kind != NullValue && kind != TextValue
		}
		switch {
		case null && t.Lookup == nil: // A NULL makes no key.
		case t.Key == nil:
			return []Change{{Rule: t.Rule}}
		case unknown:
			return []Change{{Rule: t.Rule, Cause: "the log does not give the text of a column that makes the key, in " + t.Table}}
		case t.Lookup == nil:
			changes = AppendKeyChanges(changes, t.Rule, t.Key, keyColumns, func(name string) string { return version[name].Text })
		default:
			lookup := &Lookup{Query: t.Lookup, Key: t.Key}
			for _, name := range keyColumns {
				lookup.Values = append(lookup.Values, version[name])
			}
			changes = append(changes, Change{Rule: t.Rule, Lookup: lookup})
		}
	}
	return changes
}

// Keeps reports whether an UPDATE is known to have left the columns as they were.
func (r Row) Keeps(columns ...string) bool {
	return !slices.ContainsFunc(columns, func(name string) bool {
		value := r.New[name]
		return value.Kind == MissingValue || value.Kind != UnchangedValue && value != r.Old[name]
	})
}

// AppendKeyChanges appends a change for each key or group that one row spells. columns are the names in the key's
// template, and value gives their text.
//
// A database pads a decimal with zeros to its column's scale, and finds 5.00 for the key price:5 too. So a value
// with such zeros makes one key with them and one without.
func AppendKeyChanges(changes []Change, rule *policy.Rule, key *policy.KeyTemplate, columns []string, value func(name string) string) []Change {
	var padded []string
	for _, name := range columns {
		if isPaddedDecimal(value(name)) {
			padded = append(padded, name)
		}
	}
	for trimmed := range 1 << len(padded) { // Each bit stands for one of padded.
		spelled := key.Expand(func(name string) string {
			if i := slices.Index(padded, name); i >= 0 && trimmed&(1<<i) != 0 {
				return strings.TrimSuffix(strings.TrimRight(value(name), "0"), ".")
			}
			return value(name)
		})
		changes = append(changes, Change{Rule: rule, Key: spelled, Group: key.IsGroup()})
	}
	return changes
}

// isPaddedDecimal reports whether text is a number whose fraction ends in a zero.
func isPaddedDecimal(text string) bool {
	return strings.HasSuffix(text, "0") && strings.Trim(strings.TrimPrefix(text, "-"), "0123456789") == "."
}
