// Package postgres is the driver for PostgreSQL. It loads rows, and follows logical replication.
package postgres

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/urlopt"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Driver implements [backend.Driver].
type Driver struct{}

// Dialer reads the URL's options, and the files that they name.
func (Driver) Dialer(source *policy.Source) (backend.Dialer, error) {
	config, searchPath, err := parseURL(source.URL)
	if err != nil {
		return nil, err
	}
	if config.RuntimeParams["application_name"] == "" {
		config.RuntimeParams["application_name"] = "cacheproxy"
	}
	return func(ctx context.Context) (backend.Conn, error) {
		pg, err := pgconn.ConnectConfig(ctx, config.Config.Copy())
		if err = connectError(err); hasState(err, tooManyConnections) || sqlState(err) != "" && poolerFull.MatchString(err.Error()) {
			return nil, fmt.Errorf("%w: %w", backend.ErrTooManyConnections, err)
		} else if err != nil {
			return nil, err
		}
		c := &conn{pg: pg, described: map[string]*description{}, batches: map[string]*batch{}, types: newTypeReaders(pg.ParameterStatus("TimeZone"))}
		if err := c.setUp(ctx, searchPath); err != nil {
			c.Close()
			return nil, err
		}
		return c, nil
	}, nil
}

// poolerFull matches the words of a pooler that takes no more clients. PgBouncer has one SQLSTATE for all its errors.
var poolerFull = regexp.MustCompile(`(?i)no more connections allowed|client connections`)

// connectError prefers the server's own refusal to the list of all attempts, which starts with the one that offered TLS.
func connectError(err error) error {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		return refusal
	}
	return err
}

// parseURL also returns the search path that Prisma's or Rails's option asks for. That is left out of the
// configuration, since a pooler would refuse it at login.
func parseURL(address string) (_ *pgx.ConnConfig, searchPath string, _ error) {
	config, err := pgx.ParseConfig(translateTLSOptions(address))
	if err != nil {
		if parseErr, ok := errors.AsType[*pgconn.ParseConfigError](err); ok {
			parseErr.ConnString = policy.Redact(address)
		}
		return nil, "", err
	}
	searchPath = config.RuntimeParams["schema_search_path"]
	if schema := config.RuntimeParams["schema"]; schema != "" {
		searchPath = pgx.Identifier{schema}.Sanitize()
	}
	for _, name := range append([]string{"schema", "schema_search_path", "encoding"}, urlopt.Ignored...) {
		delete(config.RuntimeParams, name) // the server would refuse it as a setting
	}
	// Values are read as text, so these must not follow the server's settings.
	config.RuntimeParams["client_encoding"] = "UTF8"
	config.RuntimeParams["datestyle"] = "ISO"
	return config, searchPath, nil
}

// translateTLSOptions gives the TLS options of asyncpg and Prisma the names that libpq has for them.
func translateTLSOptions(address string) string {
	base, query, found := strings.Cut(address, "?")
	if !found {
		return address
	}
	options := strings.Split(query, "&")
	if slices.ContainsFunc(options, func(option string) bool { return strings.HasPrefix(option, "sslaccept=") }) {
		strict := slices.Contains(options, "sslaccept=strict")
		options = slices.DeleteFunc(options, func(option string) bool {
			return strings.HasPrefix(option, "sslaccept=") || strict && strings.HasPrefix(option, "sslmode=")
		})
		if strict {
			options = append(options, "sslmode=verify-full")
		}
		for i, option := range options {
			options[i] = strings.Replace(option, "sslcert=", "sslrootcert=", 1)
		}
	}
	for i, option := range options {
		if mode, ok := strings.CutPrefix(option, "ssl="); ok && mode != "true" { // libpq itself knows ssl=true
			options[i] = "sslmode=" + mode
		}
	}
	return base + "?" + strings.Join(options, "&")
}
