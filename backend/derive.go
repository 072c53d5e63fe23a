package backend

import (
	"context"

	"github.com/cacheproxy/cacheproxy/policy"
)

// A Deriver is a [Feed] that can tell from a query which changes outdate its results.
type Deriver interface {
	// Derive does not run the query. params are the rule's parameters, in the order of the key. It returns an
	// error for a query that cannot be followed. It is cheap while the definitions that it rests on are unchanged.
	Derive(ctx context.Context, query policy.Query, params []Param) (Derivation, error)
}

// A Poller is a [Deriver] whose stream cannot tell of migrations.
type Poller interface {
	// Redefined reports whether a definition that Derive has read may have changed since the last call. It is cheap enough
	// to be asked several times a second. It may miss a change, so Derive is still called now and then.
	Redefined(ctx context.Context) bool
}

// Param is a parameter of a rule.
type Param struct {
	Name string
	Type policy.ParamType
}

// ParamsOf lists a rule's parameters in the order of the key.
func ParamsOf(rule *policy.Rule) (params []Param) {
	for _, name := range rule.Params.Names() {
		params = append(params, Param{Name: name, Type: rule.Params.TypeOf(name)})
	}
	return params
}

// Derivation is what the result of a query depends on.
type Derivation struct {
	// Version changes with the definition of any table or view that the query reads.
	Version string
	// Uses covers every table that the query reads, directly or through views.
	Uses []TableUse
	// Descendants names the partitions and child tables of the tables in Uses. An entry for a table follows those too.
	// The list may be out of date.
	Descendants []string
	// Views names the views that the query reads, if the feed's stream can tell of their changes.
	Views []string
	// Unseen says what else can change the result, such as a function that may read tables, or the clock.
	Unseen []string
	// ByBytes names the text parameters that the query only compares byte by byte. For the others, name:ada and
	// name:ADA may load one row.
	ByBytes []string
}

// TableUse says which keys a changed row of one table can reach.
type TableUse struct {
	Table string // as in invalidate_on
	// Columns are those that the query mentions. Nil stands for all.
	Columns []string
	// Key has a column for each of the rule's first parameters. With fewer columns than parameters it stands for
	// a group of keys, and with no column for every key of the rule.
	Key []string
	// Lookup, unless empty, is a query with the row's columns for parameters. Key then names columns of its result.
	Lookup string
	// Unindexed are the columns, as table.column, that Lookup searches with no index.
	Unindexed []string
	// Cause says why Key is empty.
	Cause string
}
