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

// finder returns a lookup of the key's columns by the foreign key's, or nil if it could miss a row. It runs later,
// so it needs the entry to invalidate a row whose foreign key has been changed again by then.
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

// effect is what a foreign key does to a row's children, if it has any. Only the foreign key's columns are known of them.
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

// row returns the named columns of each child, as if the log had its change with a short image.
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

// changes returns what the effect outdates by the child's nth reader, if that is known.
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

// coversSpellings reports whether the key that a reader makes of text stands for those of the text's other spellings.
func coversSpellings(reader rowReader, c column, text string) bool {
	return !c.hasSpellings() || reader.Lookup == nil && c.kind().Spells != nil &&
		(reader.Rule.HasSpellings() || !reader.Rule.ExactKeys && uuid.Validate(text) == nil)
}
