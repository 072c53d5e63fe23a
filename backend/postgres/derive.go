package postgres

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
	"github.com/cacheproxy/cacheproxy/policy"
)

// showTree has the server send the tree of each statement that it prepares, with names, operators and casts resolved,
// and with views and row policies expanded. Any role may ask for that. The server's log gets a copy.
const showTree = `SELECT set_config('lock_timeout', '200ms', true), set_config('client_min_messages', 'log', true),
	set_config('debug_pretty_print', 'off', true), set_config('debug_print_rewritten', 'on', true)`

// lockedQuery lists what the prepared query, its views and their row policies name, all of which stays locked until the
// transaction ends. A plan would not do: it leaves out the tables that the given values make needless.
const lockedQuery = `
SELECT string_agg(relation::text, ' ') FROM pg_catalog.pg_locks
WHERE pid = pg_catalog.pg_backend_pid() AND relation >= ` + firstUserOID

// derivation is the outcome for a query. It is reused for as long as stampQuery gives the same stamp.
type derivation struct {
	backend.Derivation
	refusal              error
	relations, functions []string
	stamp                []byte
}

// hear keeps the last tree that the server has sent. It runs within [feed.use].
func (f *feed) hear(_ *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Message == "rewritten parse tree:" {
		f.tree = notice.Detail
	}
}

// Derive implements [backend.Deriver]. While no definition changes, it costs one query of the catalog, which locks no table.
func (f *feed) Derive(ctx context.Context, query policy.Query, params []backend.Param) (backend.Derivation, error) {
	var d derivation
	err := f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		key := fmt.Sprint(params, query.SQL)
		if d = f.derived[key]; d.stamp != nil {
			if stamp, err := f.ask(ctx, conn, stampQuery, d.relations, d.functions); err != nil || bytes.Equal(stamp, d.stamp) {
				return err
			}
		}
		return pgx.BeginFunc(ctx, conn, func(pgx.Tx) (err error) {
			if d, err = f.derive(ctx, conn, query, params); err == nil {
				f.derived[key] = d
			}
			return err
		})
	})
	if err == nil && d.refusal != nil {
		err = backend.Reject(d.refusal)
	}
	if err != nil {
		return backend.Derivation{}, err
	}
	return d.Derivation, nil
}

func (f *feed) derive(ctx context.Context, conn *pgx.Conn, query policy.Query, params []backend.Param) (d derivation, _ error) {
	sql, names := query.Bind(func(n int, _ string) string { return placeholder(n) })
	tree, err := f.prepare(ctx, conn, sql)
	if err != nil {
		return d, err
	}
	locked, err := f.ask(ctx, conn, lockedQuery)
	if err != nil {
		return d, err
	}
	d.relations = append(strings.Fields(string(locked)), oidsIn(tree, "relid")...)
	d.functions = oidsIn(tree, "funcid", "opfuncid", "aggfnoid", "winfnoid")
	types := oidsIn(tree, "vartype", "paramtype", "resulttype", "funcresulttype", "consttype")
	if d.stamp, err = f.ask(ctx, conn, stampQuery, d.relations, d.functions); err != nil {
		return d, err
	}
	details, err := f.ask(ctx, conn, schemaQuery, d.relations, types, oidsIn(tree, "opno"))
	var s schema
	if err = cmp.Or(err, json.Unmarshal(d.stamp, &s), json.Unmarshal(details, &s)); err != nil {
		return d, err
	}
	tables, unseen, refusal := s.survey()
	if d.refusal = errors.Join(refusal, onlyReads(tree)); d.refusal != nil {
		return d, nil
	}

	b := builder{schema: &s}
	for _, name := range names {
		b.params = append(b.params, slices.IndexFunc(params, func(p backend.Param) bool { return p.Name == name }))
	}
	cause := "the query names it in a part that it does not use"
	if model := b.statement(tree); b.gap == "" {
		d.Derivation = derive.Derive(model, params)
	} else {
		cause = b.gap
	}
	derive.Cover(&d.Derivation, tables, cause)
	d.Version, d.Descendants, d.Unseen = s.version(), s.Descendants, slices.Concat(unseen, unseenIn(tree, sql, types))
	slices.Sort(d.Unseen)
	d.Unseen = slices.Compact(d.Unseen)
	return d, nil
}

// prepare returns the list of the statement's trees, or nil if the server has sent none that can be read.
func (f *feed) prepare(ctx context.Context, conn *pgx.Conn, sql string) (*node, error) {
	if _, err := f.ask(ctx, conn, showTree); err != nil {
		return nil, err
	}
	f.tree = ""
	if _, err := conn.PgConn().Prepare(ctx, "", sql, nil); err != nil {
		return nil, classify(err, backend.Statement{})
	}
	tree := parseNode(f.tree)
	_, err := conn.Exec(ctx, "SET LOCAL debug_print_rewritten = off")
	return tree, err
}

// ask runs a query whose arguments are lists of OIDs, and returns the first value. It takes one round trip,
// and leaves no setting in the session, which a pooler may share.
func (f *feed) ask(ctx context.Context, conn *pgx.Conn, sql string, lists ...[]string) ([]byte, error) {
	var args [][]byte
	for _, oids := range lists {
		args = append(args, []byte("{"+strings.Join(oids, ",")+"}"))
	}
	var batch pgconn.Batch
	batch.ExecParams(`SELECT pg_catalog.set_config('jit', 'off', true), CASE WHEN $1 <> '' THEN pg_catalog.set_config('search_path', $1, true) END`,
		[][]byte{[]byte(f.searchPath)}, nil, nil, nil)
	batch.ExecParams(sql, args, nil, nil, nil)
	results, err := conn.PgConn().ExecBatch(ctx, &batch).ReadAll()
	if err != nil {
		return nil, err
	}
	return results[1].Rows[0][0], nil
}

func oidsIn(tree *node, fields ...string) (oids []string) {
	tree.visit(func(n *node) {
		for _, field := range fields {
			if oid := n.word(field); oid != "" {
				oids = append(oids, oid)
			}
		}
	})
	slices.Sort(oids)
	return slices.Compact(oids)
}

func onlyReads(tree *node) (err error) {
	tree.visit(func(n *node) {
		if n.kind() == "QUERY" && n.number("commandType") != selectCommand {
			err = errors.New("the query is not a plain SELECT, so nothing says what its result depends on")
		}
	})
	return err
}

const theClock = "the clock"

// clockLiteral finds a literal such as 'now', which gives the current time if it is read as one of clockTypes.
var (
	clockLiteral = regexp.MustCompile(`(?i)['$][\d\s:.]*(now|today|tomorrow|yesterday)\b[^'$(]*['$]`)
	clockTypes   = []string{"1082", "1083", "1114", "1184", "1266"} // date, time and timestamp, with a zone or none
)

// unseenIn finds what can change the query's result while no row changes, other than the functions that survey names.
func unseenIn(tree *node, sql string, types []string) (unseen []string) {
	if tree == nil {
		return []string{"any function that the query calls, since the query is not understood"}
	}
	if clockLiteral.MatchString(sql) && slices.ContainsFunc(types, func(oid string) bool { return slices.Contains(clockTypes, oid) }) {
		unseen = append(unseen, theClock)
	}
	tree.visit(func(n *node) {
		switch {
		case n.kind() == "SQLVALUEFUNCTION" && n.number("op") <= 8: // CURRENT_DATE to LOCALTIMESTAMP
			unseen = append(unseen, theClock)
		case n.kind() == "TABLESAMPLECLAUSE":
			unseen = append(unseen, "the rows that TABLESAMPLE picks")
		case n.kind() == "VAR" && n.number("varattno") < 0 && n.number("varattno") != tableOIDColumn:
			unseen = append(unseen, "a system column, which locks and VACUUM change too")
		}
	})
	return unseen
}
