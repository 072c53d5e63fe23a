package derive

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
)

// Derive returns a derivation with Uses and ByBytes set.
//
// Each mention of a table gets a [tie], which says which of the table's rows are relevant to a key. A row is relevant
// if its columns equal the key's parameters and, where the tie has a parent table, the columns of a relevant row of the
// parent. The key's result would be the same without all other rows. So it changes only when a row changes that is
// relevant before or after the change.
//
// A lookup runs later than the change, so the rows that led to the key may be gone, as when a transaction changes both ends
// of a join. The key is invalidated all the same:
//
//  1. Of all changes to relevant rows since the key was loaded, take one whose table has the fewest parents above it.
//  2. The relevant rows of those parents have not changed in any column that the query mentions.
//  3. So the lookup for that change finds the key, whenever it runs.
//
// This needs an entry for each table on the way, and lookups whose only conditions are the ties' equalities.
func Derive(q *Query, params []backend.Param) (d backend.Derivation) {
	layout, read := layOut(q), readBy(q)
	for _, ties := range layout.tieCases(q.Where, params) {
		for _, source := range layout.tables {
			use := ties[source].use(params)
			use.Columns = read.columnsOf(source)
			add(&d, use)
		}
	}
	d.ByBytes = read.byBytes(params)
	return d
}

// add merges the uses that differ only in their columns.
func add(d *backend.Derivation, use backend.TableUse) {
	i := slices.IndexFunc(d.Uses, func(u backend.TableUse) bool {
		return u.Table == use.Table && u.Lookup == use.Lookup && slices.Equal(u.Key, use.Key)
	})
	switch {
	case i < 0:
		d.Uses = append(d.Uses, use)
	case use.Columns == nil || d.Uses[i].Columns == nil:
		d.Uses[i].Columns = nil
	default:
		d.Uses[i].Columns = union(d.Uses[i].Columns, use.Columns...)
	}
}

// Cover adds a use for each of the tables that d lacks, under which any change to the table outdates every key.
func Cover(d *backend.Derivation, tables []string, cause string) {
	for _, table := range tables {
		if !slices.ContainsFunc(d.Uses, func(u backend.TableUse) bool { return u.Table == table }) {
			d.Uses = append(d.Uses, backend.TableUse{Table: table, Cause: cause})
			d.ByBytes = nil // the query may compare the parameters with that table too
		}
	}
}

func union(names []string, more ...string) []string {
	for _, name := range more {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}
