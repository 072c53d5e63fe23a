package source

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// layoutLife is how long a comparison of batch_query with query is trusted.
const layoutLife = 10 * time.Second

// batchQuery runs a rule's batch_query, and sorts its rows by key.
type batchQuery struct {
	source *source
	rule   *policy.Rule
	param  string
	layout atomic.Pointer[layout] // nil until the two queries have been compared
}

// layout is how the columns of batch_query relate to those of query.
type layout struct {
	columns      []string // of batch_query
	valueColumns []string // of query: the same, perhaps without the key
	key          int      // in columns
	found        time.Time
}

func newBatchQuery(src *source, rule *policy.Rule) *batchQuery {
	return &batchQuery{source: src, rule: rule, param: parameterNames(*rule.Load.BatchQuery)[0]}
}

// room ignores how long the query takes: the rule has asked for batches, and a slow query may gain the most from them.
func (*batchQuery) room() int { return maxBatchKeys }

func (q *batchQuery) loadBatch(ctx context.Context, loads []pending) ([]answer, error) {
	keys := make([]policy.Arg, len(loads))
	for i, load := range loads {
		keys[i] = load.Arg(q.param)
	}
	var rows *batchSink
	err := q.source.pool.use(ctx, func(ctx context.Context, conn backend.Conn) (err error) {
		l := q.layout.Load()
		if l == nil || time.Since(l.found) > layoutLife {
			if l, err = q.findLayout(ctx, conn); err != nil {
				if ctx.Err() == nil && conn.Usable() {
					return backend.NoBatch(err.Error())
				}
				return err
			}
			q.layout.Store(l)
		}
		q.source.shared.queries.Add(1)
		rows = newBatchSink(l, q.rule.Load.As, keys)
		if err = conn.Query(ctx, batchStatement(*q.rule.Load.BatchQuery, keys), rows); err != nil {
			q.layout.CompareAndSwap(l, nil) // a table may have changed
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return rows.answers(keys), nil
}

// findLayout fails if the rows of batch_query cannot stand in for those of query.
func (q *batchQuery) findLayout(ctx context.Context, conn backend.Conn) (_ *layout, err error) {
	load, l := q.rule.Load, &layout{found: time.Now()}
	if l.valueColumns, err = columnsOf(ctx, conn, nullStatement(q.rule, load.Query)); err != nil {
		return nil, err
	}
	if err := newResult(load.As).SetColumns(l.valueColumns); err != nil {
		return nil, err
	}
	if l.columns, err = columnsOf(ctx, conn, nullStatement(q.rule, *load.BatchQuery)); err != nil {
		return nil, fmt.Errorf("batch_query: %w", err)
	}
	isKey := func(column string) bool { return strings.EqualFold(column, q.param) } // PostgreSQL folds names
	l.key = slices.IndexFunc(l.columns, isKey)
	if l.key < 0 || slices.ContainsFunc(l.columns[l.key+1:], isKey) {
		return nil, fmt.Errorf("batch_query needs exactly one column named %s, to tell which key a row is for: select what IN compares AS %[1]s", q.param)
	}
	withoutKey := slices.Delete(slices.Clone(l.columns), l.key, l.key+1)
	if !slices.Equal(l.columns, l.valueColumns) && !slices.Equal(withoutKey, l.valueColumns) {
		return nil, fmt.Errorf("batch_query returns the columns %q and query %q: they must be the same, in the same order, but for %s",
			l.columns, l.valueColumns, q.param)
	}
	return l, q.checkText()
}

// These are matched against the query with a NUL byte in place of the IN list.
var (
	comparedColumn = regexp.MustCompile(`(?i)(\w+)["\x60\]]?\s+IN\s*\(\s*\x00`)
	parentheses    = regexp.MustCompile(`\([^()\x00]*\)`)
	limitAfterList = regexp.MustCompile(`(?is)\x00.*\b(LIMIT\s+\d|OFFSET\s+\d|FETCH\s+(FIRST|NEXT)\b)`)
)

// checkText catches two mistakes that are easy to make when copying query, and give wrong values with no error.
func (q *batchQuery) checkText() error {
	sql, _ := q.rule.Load.BatchQuery.Bind(func(int, string) string { return "\x00" })
	if m := comparedColumn.FindStringSubmatch(sql); m != nil && !strings.EqualFold(m[1], q.param) {
		renamed := regexp.MustCompile(`(?i)\b` + m[1] + `["\x60\]]?(::\w+)?\s+(AS\s+)?["\x60\[]?` + q.param + `\b`)
		if !renamed.MatchString(sql) {
			return fmt.Errorf("batch_query finds rows by %s, but its column %s is something else: select %[1]s AS %[2]s, or name the parameter %[1]s", m[1], q.param)
		}
	}
	for parentheses.MatchString(sql) { // a subquery may have a limit of its own
		sql = parentheses.ReplaceAllString(sql, " ")
	}
	if limitAfterList.MatchString(sql) {
		return errors.New("batch_query limits the rows of all its keys together, so some would seem to have none: remove the LIMIT")
	}
	return nil
}

var errStrayRow = backend.NoBatch("batch_query returned a row whose key column holds none of the keys that were asked for")

// batchSink gives each row of a batch to the result of its key.
type batchSink struct {
	*layout
	results map[string]*result // by the key's text; nil once its rows have not fitted
	begun   bool
}

func newBatchSink(l *layout, shape policy.Shape, keys []policy.Arg) *batchSink {
	b := &batchSink{layout: l, results: make(map[string]*result, len(keys))}
	for _, key := range keys {
		r := newResult(shape)
		r.columns, b.results[key.Text] = l.valueColumns, r
	}
	return b
}

func (b *batchSink) SetColumns(names []string) error {
	if !slices.Equal(names, b.columns) {
		return rejectf("the columns of batch_query have changed")
	}
	return nil
}

func (b *batchSink) HasRows() bool { return b.begun }

func (b *batchSink) AddRow(cells []backend.Cell) error {
	b.begun = true
	key := bytes.ToLower(cells[b.key].Bytes) // a UUID may be stored as text in capitals
	r, asked := b.results[string(key)]
	if !asked {
		return errStrayRow
	}
	if len(b.valueColumns) < len(cells) {
		cells = slices.Delete(cells, b.key, b.key+1)
	}
	if r != nil && r.AddRow(cells) != nil {
		b.results[string(key)] = nil
	}
	return nil
}

// answers sends a key whose rows did not fit the rule's shape to be loaded alone. The rule's query may pick one row with LIMIT 1.
func (b *batchSink) answers(keys []policy.Arg) []answer {
	answers := make([]answer, len(keys))
	for i, key := range keys {
		if r := b.results[key.Text]; r != nil {
			answers[i].value, answers[i].err = r.value()
		} else {
			answers[i].err = errLoadAlone
		}
	}
	return answers
}
