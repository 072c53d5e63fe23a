package main

import (
	"fmt"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// database is a PostgreSQL that counts its own queries.
type database struct {
	*testenv.Postgres
	lab *lab
}

func findPostgres() (string, error) { return find("postgres", "postgresql") }

// startPostgres runs setup on a new server, whose pool then keeps up to connections open.
func (l *lab) startPostgres(connections int, setup string) (*database, error) {
	if _, err := findPostgres(); err != nil {
		return nil, err
	}
	server, err := testenv.StartPostgres("shared_preload_libraries=pg_stat_statements")
	if err != nil {
		return nil, err
	}
	l.onClose(func() { _ = server.Close() })
	server.DB.SetMaxOpenConns(connections)
	server.DB.SetMaxIdleConns(connections)
	_, err = server.DB.ExecContext(l.ctx, "CREATE EXTENSION pg_stat_statements; "+setup)
	return &database{server, l}, err
}

// itemsTable has the ids from 1 to rows, each at version 0.
func itemsTable(rows int) string {
	return fmt.Sprintf(`CREATE TABLE items (id bigint PRIMARY KEY, version bigint NOT NULL DEFAULT 0);
		INSERT INTO items (id) SELECT generate_series(1, %d); ANALYZE items`, rows)
}

const itemQuery = "SELECT version FROM items WHERE id = :id"

// positional turns a rule's query into the one that an application would send.
func positional(query string) string { return strings.Replace(query, ":id", "$1", 1) }

// itemRule reads through to itemsTable. Settings of load may follow it, and then those of the rule.
func itemRule(prefix, ttl string) string {
	return fmt.Sprintf("  - prefix: %q\n    params: \"<id:int>\"\n    ttl: %s\n    load:\n      source: db\n      as: raw\n      query: %s\n", prefix, ttl, itemQuery)
}

// source declares the source "db", and opens the list of rules. Its connections go by the name cacheproxy.
func (d *database) source() string {
	return fmt.Sprintf("sources: {db: {url: %q, timeout: %v}}\nrules:\n", d.URL+"&application_name=cacheproxy", patience)
}

// queries returns a reader of how many SELECTs on a table the server has finished since it started.
func (d *database) queries(table string) func() (float64, error) {
	return func() (calls float64, err error) {
		err = d.DB.QueryRowContext(d.lab.ctx, "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query LIKE $1",
			"SELECT % FROM "+table+"%").Scan(&calls)
		return calls, err
	}
}

// openAll makes the pool's connections ahead of a measurement.
func (d *database) openAll() error {
	for range d.DB.Stats().MaxOpenConnections {
		conn, err := d.DB.Conn(d.lab.ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
	}
	return nil
}
