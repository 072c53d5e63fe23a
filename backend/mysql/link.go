package mysql

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/uuid"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// link is a foreign key between two tables of the catalog.
type link struct {
	foreignKey
	child         *table
	parentIndexes map[string]int
	alike         []bool          // for each column, whether the parent's value can stand for the child's
	finders       []*policy.Query // for each of the child's readers, or nil
}

func newLink(parent, child *table, key foreignKey) *link {
	l := &link{foreignKey: key, child: child, parentIndexes: parent.indexesOf(key.parentColumns)}
	for i, name := range key.columns {
		kind := child.column(name).kind().Name
		l.alike = append(l.alike, kind != "" && kind == parent.column(key.parentColumns[i]).kind().Name)
	}
	for _, reader := range child.readers {
		l.finders = append(l.finders, l.finder(reader))
	}
	return l
}

// finder returns a lookup that finds the child rows' keys by the foreign key's new value, or nil if that could miss a row.
// The lookup runs later, when a child's foreign key may have changed again. That is safe only if such a change
// invalidates the child's key by itself, so the entry's columns must include the foreign key's.
func (l *link) finder(reader rowReader) *policy.Query {
	if reader.Key == nil || reader.Lookup != nil {
		return nil
	}
	selected, conditions := []string{"1"}, []string{}
	for _, name := range reader.KeyColumns() {
		if l.child.column(name).kind().Spells == nil { // a lookup may print it in another way than the feed
			return nil
		}
		selected = append(selected, quoteName(name))
	}
	for i, name := range l.columns {
		if reader.Columns != nil && indexOfName(reader.RowColumns(), name) < 0 {
			return nil
		}
		conditions = append(conditions, fmt.Sprintf("%s <=> :v%d", quoteName(name), i))
	}
	query, err := policy.ParseSelect(fmt.Sprintf("SELECT DISTINCT %s FROM %s WHERE %s", strings.Join(selected, ", "), l.child.name, strings.Join(conditions, " AND ")), policy.MySQL)
	if err != nil {
		return nil
	}
	return &query
}

func indexOfName(names []string, name string) int {
	return slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) })
}

// effect is what a foreign key does to a row's children, if the row has any. The log lacks the children,
// so only the values of the foreign key's columns are known.
type effect struct {
	*link
	before, after []backend.RowValue // after is nil if they are deleted
}

// spread adds the effects of a change to the parent, on its children and on theirs.
func (l *link) spread(parent backend.Row, effects []effect) []effect {
	e, acts := l.effectOf(parent)
	if !acts || slices.ContainsFunc(effects, e.equal) { // foreign keys may form a cycle
		return effects
	}
	effects = append(effects, e)
	for _, next := range l.child.children {
		effects = next.spread(e.row(next.parentColumns), effects)
	}
	return effects
}

func (e effect) equal(other effect) bool {
	return e.link == other.link && slices.Equal(e.before, other.before) && slices.Equal(e.after, other.after)
}

func (l *link) effectOf(parent backend.Row) (e effect, acts bool) {
	action, deleted := l.onUpdate, parent.New == nil
	if deleted {
		action = l.onDelete
	}
	e.link = l
	for i, name := range l.parentColumns {
		if action == "" || parent.Old[name].Kind == backend.NullValue {
			return e, false
		}
		inChild := func(value backend.RowValue) backend.RowValue {
			if value.Kind == backend.NullValue || value.Kind == backend.TextValue && l.alike[i] {
				return value
			}
			return backend.RowValue{}
		}
		kept := !deleted && parent.Keeps(name)
		acts, e.before = acts || !kept, append(e.before, inChild(parent.Old[name]))
		switch {
		case action == "SET NULL":
			e.after = append(e.after, backend.RowValue{Kind: backend.NullValue})
		case action == "SET DEFAULT":
			e.after = append(e.after, backend.RowValue{})
		case kept:
			e.after = append(e.after, unchanged(e.before[i]))
		case !deleted:
			e.after = append(e.after, inChild(parent.New[name]))
		}
	}
	return e, acts
}

// unchanged returns what stands in a row's new version for a value that is as it was.
func unchanged(old backend.RowValue) backend.RowValue {
	if old.Kind == backend.MissingValue {
		return backend.RowValue{Kind: backend.UnchangedValue}
	}
	return old
}

// row returns the change to each child, in the named columns, as the log would give it under binlog_row_image = MINIMAL.
func (e effect) row(names []string) backend.Row {
	row := backend.Row{Old: map[string]backend.RowValue{}, New: map[string]backend.RowValue{}}
	for _, name := range names {
		if i := indexOfName(e.columns, name); i >= 0 {
			row.Old[name] = e.before[i]
			if e.after != nil {
				row.New[name] = e.after[i]
			}
		} else if !e.child.column(name).generated {
			row.New[name] = backend.RowValue{Kind: backend.UnchangedValue}
		}
	}
	if e.after == nil {
		row.New = nil
	}
	return row
}

// changes returns what the effect outdates under the child's nth entry. The first case that fits applies:
//
//   - It changes no column that the entry uses: nothing.
//   - The key is made of the foreign key's columns alone: the keys of the parent's old and new values.
//   - The children stay, and keep their keys: a lookup of the rows that now hold the new value.
//   - Otherwise, as after ON DELETE CASCADE, the keys are not known, and the caller clears the rule.
func (e effect) changes(nth int) (_ []backend.Change, known bool) {
	reader := e.child.readers[nth]
	row := e.row(reader.RowColumns())
	keysKept := true
	for _, name := range reader.KeyColumns() {
		kept := row.Keeps(name)
		keysKept = keysKept && kept
		// A child may spell its parent's text in another way, such as MUG for mug.
		if old := row.Old[name]; old.Kind == backend.TextValue && !coversSpellings(reader, e.child.column(name), old.Text) {
			row.Old[name] = backend.RowValue{}
			if kept {
				row.New[name] = unchanged(row.Old[name])
			}
		}
	}
	changes := reader.Changes(row)
	if !slices.ContainsFunc(changes, func(c backend.Change) bool { return c.Key == nil && c.Lookup == nil }) {
		return changes, true
	}
	unknown := func(v backend.RowValue) bool { return v.Kind != backend.TextValue && v.Kind != backend.NullValue }
	if e.finders[nth] == nil || e.after == nil || !keysKept || slices.ContainsFunc(e.after, unknown) {
		return nil, false
	}
	return []backend.Change{{Rule: reader.Rule, Lookup: &backend.Lookup{Query: e.finders[nth], Key: reader.Key, Values: e.after}}}, true
}

// coversSpellings reports whether invalidating the key that is made of text also invalidates the keys of
// every other text that the column treats as equal.
func coversSpellings(reader rowReader, c column, text string) bool {
	return !c.hasSpellings() || reader.Lookup == nil && c.kind().Spells != nil &&
		(reader.Rule.HasSpellings() || !reader.Rule.ExactKeys && uuid.Validate(text) == nil)
}
