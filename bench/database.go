package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// items is the table that all suites query. It has rows consecutive ids from first, each at version 0.
type items struct {
	first, rows int
	textKey     bool
}

const itemQuery = "SELECT version FROM items WHERE id = :id"

// create returns the statements that make the table, given a relation of its ids in the column seq.
func (t items) create(ids string) string {
	idType := "bigint"
	if t.textKey {
		idType = "text"
	}
	return fmt.Sprintf("CREATE TABLE items (id %s PRIMARY KEY, version bigint NOT NULL DEFAULT 0); INSERT INTO items (id) SELECT seq FROM %s", idType, ids)
}

func (t items) last() int { return t.first + t.rows - 1 }

// database is a server that has the table items.
type database struct{ *testenv.Database }

func findPostgres() (string, error) { return find("postgres", "postgresql") }
func findMariaDB() (string, error)  { return find("mariadbd", "mariadb-server") }

// startPostgres starts a server that counts its queries, and opens a pool of so many connections to it.
func (l *lab) startPostgres(connections int, table items) (database, error) {
	if _, err := findPostgres(); err != nil {
		return database{}, err
	}
	server, err := testenv.StartPostgres("shared_preload_libraries=pg_stat_statements")
	if err != nil {
		return database{}, err
	}
	l.onClose(func() { _ = server.Close() })
	db, ids := database{server.Database}, fmt.Sprintf("generate_series(%d, %d) AS seq", table.first, table.last())
	return db, db.setUp(l.ctx, connections, "CREATE EXTENSION pg_stat_statements; "+table.create(ids)+"; ANALYZE items")
}

// startMariaDB starts a server with args, and opens a pool of so many connections to it.
func (l *lab) startMariaDB(connections int, table items, args ...string) (database, error) {
	if _, err := findMariaDB(); err != nil {
		return database{}, err
	}
	server, err := testenv.StartMariaDB(args...)
	if err != nil {
		return database{}, err
	}
	l.onClose(func() { _ = server.Close() })
	db := database{server.Database}
	return db, db.setUp(l.ctx, connections, table.create(fmt.Sprintf("seq_%d_to_%d", table.first, table.last())))
}

// setUp runs statements, and opens the whole pool so that no measurement includes connecting.
func (d database) setUp(ctx context.Context, connections int, statements string) error {
	d.DB.SetMaxOpenConns(connections)
	d.DB.SetMaxIdleConns(connections)
	if _, err := d.DB.ExecContext(ctx, statements); err != nil {
		return err
	}
	for range connections {
		conn, err := d.DB.Conn(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
	}
	return nil
}

// queries counts the SELECTs on items that a PostgreSQL server has finished.
func (d database) queries(ctx context.Context) counter {
	return func() (calls float64, err error) {
		err = d.DB.QueryRowContext(ctx, "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query LIKE $1", "SELECT % FROM items%").Scan(&calls)
		return calls, err
	}
}

// positional turns a rule's query into the one that an application would send to PostgreSQL.
func positional(query string) string { return strings.Replace(query, ":id", "$1", 1) }
