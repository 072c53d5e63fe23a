package derived

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Entry is a derived entry of invalidate_on.
type Entry struct {
	policy.Trigger
	Cause     string   // why it has no Key
	Unindexed []string // the columns that its Lookup searches with no index
}

// Result is what has been derived from a query.
type Result struct {
	Entries []Entry
	// Descendants are the partitions and children that the entries follow with their tables.
	Descendants []string

	unseen  []string
	views   []string
	version string
}

// Derive asks the database which entries stand for a trigger that has a query.
func Derive(ctx context.Context, deriver backend.Deriver, from backend.Trigger) (*Result, error) {
	d, err := deriver.Derive(ctx, *from.Query, backend.ParamsOf(from.Rule))
	if err != nil {
		return nil, err
	}
	r := &Result{Descendants: d.Descendants, unseen: d.Unseen, views: d.Views, version: d.Version}
	for _, use := range d.Uses {
		r.add(entryOf(from, use))
	}
	return r, nil
}

func entryOf(from backend.Trigger, use backend.TableUse) Entry {
	e := Entry{Trigger: from.Trigger, Cause: use.Cause}
	e.Table, e.Columns, e.Key = use.Table, use.Columns, from.Rule.KeyOf(use.Key)
	if use.Lookup != "" && len(use.Key) > 0 {
		if lookup, err := policy.ParseSelect(use.Lookup, from.Source.Driver); err != nil {
			e.Key, e.Cause = nil, "its lookup "+err.Error()
		} else {
			e.Lookup, e.Unindexed = &lookup, use.Unindexed
		}
	}
	return e
}

// add makes one entry of those that differ only in their columns.
func (r *Result) add(e Entry) {
	i := slices.IndexFunc(r.Entries, func(other Entry) bool { return other.target() == e.target() })
	if i < 0 {
		i, r.Entries = len(r.Entries), append(r.Entries, e)
	}
	merged := &r.Entries[i]
	if merged.Columns == nil || e.Columns == nil {
		merged.Columns = nil
		return
	}
	columns, implied := []string{}, backend.Trigger{Trigger: e.Trigger}.KeyColumns()
	for _, name := range slices.Concat(merged.Columns, e.Columns) {
		if !slices.Contains(columns, name) && !slices.Contains(implied, name) {
			columns = append(columns, name)
		}
	}
	merged.Columns = columns
}

// target spells the settings that say which keys a row outdates.
func (e Entry) target() string {
	text := "table: " + word(e.Table)
	if e.Key != nil {
		text += ", key: " + strconv.Quote(e.Key.String())
	}
	if e.Lookup != nil {
		text += ", lookup: " + strconv.Quote(e.Lookup.SQL)
	}
	return text
}

// String spells the entry as YAML, whose double-quoted strings have all of Go's escapes.
func (e Entry) String() string {
	text := fmt.Sprintf("{source: %s, %s", word(e.Source.Name), e.target())
	if e.Columns != nil {
		var quoted []string
		for _, name := range e.Columns {
			quoted = append(quoted, word(name))
		}
		text += ", columns: [" + strings.Join(quoted, ", ") + "]"
	}
	return text + "}"
}

var plainWord = regexp.MustCompile(`^[a-z_][a-z\d_.]*$`)

func word(text string) string {
	if plainWord.MatchString(text) && text != "null" {
		return text
	}
	return strconv.Quote(text)
}

// YAML returns the entries as the items of a list, one to a line.
func (r *Result) YAML() string {
	var lines []string
	for _, e := range r.Entries {
		lines = append(lines, "- "+e.String())
	}
	return strings.Join(lines, "\n")
}

// Tables returns the tables that the entries follow, each once.
func (r *Result) Tables() (tables []string) {
	for _, e := range r.Entries {
		if !slices.Contains(tables, e.Table) {
			tables = append(tables, e.Table)
		}
	}
	return tables
}

// UnseenWarnings says what can change the query's result and is not followed.
func (r *Result) UnseenWarnings() (warnings []string) {
	for _, what := range r.unseen {
		warnings = append(warnings, "the feed cannot see this, so leave it to the TTL or add entries for it: "+what)
	}
	return warnings
}

// Warnings adds to UnseenWarnings what is followed at a high cost.
func (r *Result) Warnings() []string {
	warnings := r.UnseenWarnings()
	for _, e := range r.Entries {
		if e.Key == nil {
			warnings = append(warnings, fmt.Sprintf("a change to %s clears the whole rule: %s", e.Table, cmp.Or(e.Cause, "nothing ties its rows to the key")))
		}
		if len(e.Unindexed) > 0 {
			warnings = append(warnings, fmt.Sprintf("the lookup for %s searches %s with no index: create one", e.Table, strings.Join(e.Unindexed, ", ")))
		}
	}
	return warnings
}
