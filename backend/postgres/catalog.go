package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// catalog is what PostgreSQL says of itself, of a feed's tables and of its publication.
// Reading it takes no lock on the tables, so no migration holds it up.
type catalog struct {
	role, database                         string // quoted for SQL
	walLevel, walLimit, standbys, encoding string
	publishesGenerated                     bool // as PostgreSQL 18 and later can
	serverVersion                          int
	onRDS                                  bool
	inRecovery, mayCreate                  bool
	maxSlots, freeSlots, proxySlots        int // proxySlots were made by proxies in this database

	trees map[string][]member // by the table's name as written; the table itself is first
	// shapes has a hash of each table's definition. ALTER TABLE can change a table's rows without any message in the stream.
	shapes []string

	version  string   // of the publication; it changes with any ALTER
	listed   []uint32 // the tables that the publication names, sorted
	complete bool     // it has every kind of change, row and column, under the partitions' own names
	mayAlter bool
	hazards  []hazard // among the publications of all proxies
}

// member is a followed table, or one of its partitions or children.
type member struct {
	OID          uint32
	Name         string // quoted for SQL
	Publishable  bool
	HasRows      bool // unlike a partitioned table
	HasChildren  bool
	IsPartition  bool
	Owned        bool
	HasVirtual   bool // a generated column that is not stored
	FullIdentity bool
	PrimaryKey   []string // empty if it has none that can be a replica identity
	Indexable    []string // columns that are NOT NULL, and too short ever to overflow an index
	Columns      []string // those that replication sends
	Identity     []string // those that it also sends of the old row
	Definition   string   // changes when a column or any part of its type does, and when a partition is attached
}

const serverQuery = `
SELECT quote_ident(current_user), quote_ident(current_database()), current_setting('wal_level'),
	current_setting('max_slot_wal_keep_size'), current_setting('synchronous_standby_names'), current_setting('server_encoding'),
	current_setting('server_version_num')::int >= 180000, current_setting('server_version_num')::int,
	to_regrole('rds_replication') IS NOT NULL, pg_is_in_recovery(),
	has_database_privilege(current_database(), 'CREATE'), current_setting('max_replication_slots')::int,
	current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
	(SELECT count(*) FROM (` + slotsQuery + `) ours)`

// Row filters and column lists came with PostgreSQL 15, hence to_jsonb.
const publicationQuery = `
SELECT concat_ws(' ', current_database(), p.oid, p.xmin, r.versions), coalesce(r.listed, '{}'),
	coalesce(pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AND NOT puballtables AND r.whole IS NOT FALSE, false),
	coalesce(pg_has_role(pubowner, 'USAGE'), true)
FROM (SELECT) one LEFT JOIN pg_publication p ON pubname = $1, LATERAL (
	SELECT string_agg(r.oid::text, ' ' ORDER BY r.oid), array_agg(prrelid ORDER BY prrelid),
		bool_and(to_jsonb(r)->>'prqual' IS NULL AND to_jsonb(r)->>'prattrs' IS NULL)
	FROM pg_publication_rel r WHERE prpubid = p.oid
) r(versions, listed, whole)`

// inIdentity is true of a row of pg_attribute that is in the replica identity of the table c.
const inIdentity = `(NOT attisdropped AND (relreplident = 'f' OR EXISTS (
	SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
		AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
		AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]))))`

// typeVersions changes with the labels of every enum and the attributes of every composite type that the columns
// of the table c are made of, through arrays, domains and ranges. It is NULL if there are none.
const typeVersions = `(
	WITH RECURSIVE used(oid) AS (
		SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
		UNION
		SELECT part FROM used JOIN pg_type t USING (oid), LATERAL (
			SELECT refobjid FROM pg_depend WHERE classid = 'pg_type'::regclass AND objid = t.oid AND refclassid = classid
			UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
		) p(part)
	)
	SELECT md5(string_agg(version, ' ' ORDER BY version)) FROM used JOIN pg_type t USING (oid), LATERAL (
		SELECT concat(e.oid, ':', e.xmin) FROM pg_enum e WHERE enumtypid = t.oid
		UNION ALL SELECT concat(attrelid, ':', attnum, ':', xmin) FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
	) v(version))`

const treeQuery = `
WITH RECURSIVE tree(oid) AS (
	SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
)
SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname), relkind IN ('r', 'p') AND relpersistence = 'p',
	relkind = 'r', relkind = 'p' OR relhassubclass, relispartition, pg_has_role(relowner, 'USAGE'),
	coalesce(a.has_virtual, false), relreplident = 'f', a.primary_key, a.indexable, a.columns, a.identity,
	concat_ws(' ', c.oid, relpersistence, a.versions, CASE WHEN NOT relispartition OR c.oid = to_regclass($1) THEN ` + typeVersions + ` END)
FROM tree JOIN pg_class c USING (oid), LATERAL (
	SELECT bool_or(NOT attisdropped AND attgenerated = 'v'),
		array_agg(attname::text ORDER BY attnum) FILTER (WHERE EXISTS (
			SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate AND indisprimary
				AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]))),
		array_agg(attname::text) FILTER (WHERE attnotnull AND (attlen > 0 OR
			atttypid IN ('varchar'::regtype, 'bpchar'::regtype) AND atttypmod BETWEEN 0 AND 260)),
		array_agg(attname::text ORDER BY attnum) FILTER (WHERE NOT attisdropped AND attgenerated = ''),
		array_agg(attname::text) FILTER (WHERE ` + inIdentity + `),
		string_agg(xmin::text, ' ' ORDER BY attnum)
	FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
) a(has_virtual, primary_key, indexable, columns, identity, versions)
ORDER BY c.oid <> to_regclass($1)::oid, c.oid`

func (f *feed) readCatalog(ctx context.Context) (*catalog, error) {
	c := &catalog{trees: map[string][]member{}}
	var queries pgx.Batch
	queries.Queue(serverQuery).QueryRow(func(row pgx.Row) error {
		return row.Scan(&c.role, &c.database, &c.walLevel, &c.walLimit, &c.standbys, &c.encoding, &c.publishesGenerated,
			&c.serverVersion, &c.onRDS, &c.inRecovery, &c.mayCreate, &c.maxSlots, &c.freeSlots, &c.proxySlots)
	})
	queries.Queue(publicationQuery, f.publication).QueryRow(func(row pgx.Row) error {
		return row.Scan(&c.version, &c.listed, &c.complete, &c.mayAlter)
	})
	queries.Queue(hazardsQuery).Query(func(rows pgx.Rows) (err error) {
		c.hazards, err = pgx.CollectRows(rows, pgx.RowToStructByPos[hazard])
		return err
	})
	for _, table := range f.tables {
		queries.Queue(treeQuery, table).Query(func(rows pgx.Rows) (err error) {
			c.trees[table], err = pgx.CollectRows(rows, pgx.RowToStructByPos[member])
			return err
		})
	}
	err := f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error { return conn.SendBatch(ctx, &queries).Close() })
	c.version = feedtext.Hash(c.version)
	for _, table := range f.tables {
		definitions := []string{table}
		for _, m := range c.trees[table] {
			definitions = append(definitions, m.Definition)
		}
		c.shapes = append(c.shapes, feedtext.Hash(definitions...))
	}
	return c, err
}
