package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// unfollowedQuery lists the tables that this session has locked, but for those in $1 with their partitions and children.
const unfollowedQuery = `
WITH RECURSIVE followed(oid) AS (
	SELECT to_regclass(name)::oid FROM unnest($1::text[]) name UNION SELECT inhrelid FROM pg_inherits JOIN followed ON inhparent = followed.oid
)
SELECT DISTINCT c.oid::regclass::text || CASE relkind WHEN 'm' THEN ' (a materialized view)' WHEN 'f' THEN ' (a foreign table)' ELSE '' END
FROM pg_locks JOIN pg_class c ON c.oid = relation
WHERE pid = pg_backend_pid() AND relkind IN ('r', 'p', 'm', 'f') AND relnamespace <> 'pg_catalog'::regnamespace
	AND NOT EXISTS (SELECT FROM followed WHERE followed.oid = c.oid)
ORDER BY 1`

// Unfollowed prepares the query, which locks each table that it, its views or their row policies name, until the transaction ends.
// A plan would not do: it leaves out the tables that the given values make needless.
func (f *feed) Unfollowed(ctx context.Context, query policy.Query, followed []string) (tables []string, _ error) {
	err := f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error {
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			if _, err := conn.PgConn().Prepare(ctx, "", backend.Statement{Query: query}.SQL(placeholder), nil); err != nil {
				return err
			}
			rows, err := tx.Query(ctx, unfollowedQuery, followed)
			if err == nil {
				tables, err = pgx.CollectRows(rows, pgx.RowTo[string])
			}
			return err
		})
	})
	return tables, err
}
