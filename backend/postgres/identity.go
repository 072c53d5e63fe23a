package postgres

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/cacheproxy/cacheproxy/backend"
)

var errTwoServers = errors.New("the url leads to more than one server: unless it is moving, give invalidate_on a second source whose url leads straight to the primary")

// identify tells which server a connection is on. It uses the simple protocol, which a replication connection needs.
func identify(ctx context.Context, conn *pgconn.PgConn) (backend.Server, error) {
	results, err := conn.Exec(ctx, serverStateQuery).ReadAll()
	if err != nil {
		return backend.Server{}, err
	}
	return serverOf(results[0].Rows[0]), nil
}

// identifyOwn tells which server the feed's ordinary connection is on.
func (f *feed) identifyOwn(ctx context.Context) (s backend.Server, err error) {
	err = f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		s, err = identify(ctx, conn.PgConn())
		return err
	})
	return s, err
}

// identifyAnother tells which server a new connection leads to.
func (f *feed) identifyAnother(ctx context.Context) (backend.Server, error) {
	other := &feed{source: f.source}
	defer other.Close()
	return other.identifyOwn(ctx)
}

// sharedIdentity fails unless conn and the feed's ordinary connection lead to one server.
func (f *feed) sharedIdentity(ctx context.Context, conn *pgconn.PgConn) (string, error) {
	own, err := f.identifyOwn(ctx)
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(ctx, f.source.Timeout)
	defer cancel()
	other, err := identify(ctx, conn)
	if err == nil && other.ID != own.ID {
		err = errTwoServers
	}
	return own.ID, err
}
