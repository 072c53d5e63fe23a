package source

import (
	"context"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// A lookup fails, and so clears its rule, if it finds more rows than this, or keys of more bytes together.
const maxLookupRows, maxLookupSize = 10_000, 16 << 20

// Lookup runs a change's lookup on a source, within its limits, and returns a change for each key or group that it finds.
func (s *Set) Lookup(ctx context.Context, name string, change backend.Change) ([]backend.Change, error) {
	statement, err := lookupStatement(*change.Lookup.Query, change.Lookup.Values)
	if err != nil {
		return nil, err
	}
	src := s.sources[name]
	var sink *lookupSink
	// Lookups have a share of the permits under the empty name, so that they do not queue behind a rule's loads.
	err = runner{src, src.shared.loads.shareOf("")}.onConn(ctx, func(ctx context.Context, conn backend.Conn) error {
		src.shared.queries.Add(1)
		sink = &lookupSink{rule: change.Rule, key: change.Lookup.Key}
		return conn.Query(ctx, statement, sink)
	})
	if err != nil {
		return nil, err // the query may still be running, and about to write sink
	}
	return sink.found, nil
}

// PrepareLookup has the database check an entry's lookup and its columns. MySQL runs it for that, with NULL for each parameter.
func (s *Set) PrepareLookup(ctx context.Context, t policy.Trigger) error {
	statement, err := lookupStatement(*t.Lookup, slices.Repeat([]backend.RowValue{{Kind: backend.NullValue}}, len(t.Lookup.Names())))
	if err != nil {
		return err
	}
	return s.check(ctx, t.Source.Name, func(ctx context.Context, conn backend.Conn) error {
		names, err := columnsOf(ctx, conn, statement)
		if err != nil {
			return err
		}
		return (&lookupSink{key: t.Key}).SetColumns(names)
	})
}

func lookupStatement(q policy.Query, values []backend.RowValue) (_ backend.Statement, err error) {
	var req backend.Request
	var empty []string
	for i, name := range q.Names() {
		req.Args = append(req.Args, policy.Arg{Name: name, Type: policy.Text, Text: values[i].Text})
		if values[i] == (backend.RowValue{Kind: backend.TextValue}) {
			empty = append(empty, name)
		}
	}
	if empty != nil {
		if q, err = q.WithEmptyText(empty); err != nil {
			return backend.Statement{}, err
		}
	}
	return bind(q, parameterNames(q), req)
}

// lookupSink makes a key of each row.
type lookupSink struct {
	rule *policy.Rule
	key  *policy.KeyTemplate

	columns    []string       // the names in key
	indexes    map[string]int // the place of each of columns in a row
	rows, size int
	found      []backend.Change
}

func (l *lookupSink) SetColumns(names []string) error {
	l.columns, l.indexes = l.key.Names(), map[string]int{}
	for _, name := range l.columns {
		i := slices.Index(names, name)
		if i < 0 {
			i = slices.IndexFunc(names, func(other string) bool { return strings.EqualFold(other, name) })
		}
		if i < 0 {
			return rejectf("the key has <%s>, but the lookup's columns are %s: select it, or name a column so with AS", name, strings.Join(names, ", "))
		}
		l.indexes[name] = i
	}
	return nil
}

func (l *lookupSink) AddRow(cells []backend.Cell) error {
	if l.rows++; l.rows > maxLookupRows || l.size > maxLookupSize {
		return rejectf("the lookup finds more than %d rows, or %d MB of keys", maxLookupRows, maxLookupSize>>20)
	}
	padded := false
	for _, i := range l.indexes {
		if cells[i].Kind == backend.Null {
			return nil
		}
		padded = padded || strings.HasSuffix(string(cells[i].Bytes), " ")
	}
	value := func(name string) string { return string(cells[l.indexes[name]].Bytes) }
	l.add(value)
	if padded { // The padding of char(n) looks like spaces that belong to the value, so both keys are made.
		l.add(func(name string) string { return strings.TrimRight(value(name), " ") })
	}
	return nil
}

func (l *lookupSink) add(value func(name string) string) {
	before := len(l.found)
	l.found = backend.AppendKeyChanges(l.found, l.rule, l.key, l.columns, value)
	for _, change := range l.found[before:] {
		l.size += len(change.Key)
	}
}

func (l *lookupSink) HasRows() bool { return l.rows > 0 }
