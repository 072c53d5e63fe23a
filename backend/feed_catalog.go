package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

// catalog is what PostgreSQL says of itself, of a feed's tables and of its publication.
// Reading it takes no lock on the tables, so no migration holds it up.
type catalog struct {
	role, database                  string // quoted for SQL
	walLevel, walLimit, standbys    string
	inRecovery, mayCreate           bool
	maxSlots, freeSlots, spareSlots int // spare: a proxy's own, in this database

	trees map[string][]member // by the table's name as written; the table itself is first
	// shapes has one for each of the feed's tables. It changes when rows may have, with no word in the stream.
	shapes []string

	version  string   // of the publication; it changes with any ALTER
	listed   []uint32 // the tables that the publication names, sorted
	complete bool     // it has every kind of change, row and column, under the partitions' own names
	mayAlter bool
}

// member is a followed table, or one of its partitions or children.
type member struct {
	OID         uint32
	Name        string // quoted for SQL
	Publishable bool
	HasRows     bool // unlike a partitioned table
	HasChildren bool
	IsPartition bool
	Owned       bool
	Columns     []string // those that replication sends
	Identity    []string // those that it also sends of the old row
	Definition  string   // changes when a column does, and when a partition is attached
}

const serverQuery = `
SELECT quote_ident(current_user), quote_ident(current_database()), current_setting('wal_level'),
	current_setting('max_slot_wal_keep_size'), current_setting('synchronous_standby_names'), pg_is_in_recovery(),
	has_database_privilege(current_database(), 'CREATE'), current_setting('max_replication_slots')::int,
	current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
	(SELECT count(*) FROM (` + slotsQuery + `) spare)`

// Row filters and column lists came with PostgreSQL 15, hence to_jsonb.
const publicationQuery = `
SELECT concat_ws(' ', current_database(), p.oid, p.xmin, r.versions), coalesce(r.listed, '{}'),
	coalesce(pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AND r.whole, false),
	coalesce(pg_has_role(pubowner, 'USAGE'), true)
FROM (SELECT) one LEFT JOIN pg_publication p ON pubname = $1, LATERAL (
	SELECT string_agg(r.oid::text, ' ' ORDER BY r.oid), array_agg(prrelid ORDER BY prrelid),
		bool_and(to_jsonb(r)->>'prqual' IS NULL AND to_jsonb(r)->>'prattrs' IS NULL)
	FROM pg_publication_rel r WHERE prpubid = p.oid
) r(versions, listed, whole)`

const treeQuery = `
WITH RECURSIVE tree(oid) AS (
	SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid
)
SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname), relkind IN ('r', 'p') AND relpersistence = 'p',
	relkind = 'r', relkind = 'p' OR relhassubclass, relispartition, pg_has_role(relowner, 'USAGE'),
	a.columns, a.identity, concat_ws(' ', c.oid, relpersistence, a.versions)
FROM tree JOIN pg_class c USING (oid), LATERAL (
	SELECT array_agg(attname::text ORDER BY attnum) FILTER (WHERE NOT attisdropped AND attgenerated = ''),
		array_agg(attname::text) FILTER (WHERE NOT attisdropped AND (relreplident = 'f' OR EXISTS (
			SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
				AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
				AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])))),
		string_agg(xmin::text, ' ' ORDER BY attnum)
	FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
) a(columns, identity, versions)
ORDER BY c.oid <> to_regclass($1)::oid, c.oid`

func (f *postgresFeed) readCatalog(ctx context.Context) (*catalog, error) {
	c := &catalog{trees: map[string][]member{}}
	var queries pgx.Batch
	queries.Queue(serverQuery).QueryRow(func(row pgx.Row) error {
		return row.Scan(&c.role, &c.database, &c.walLevel, &c.walLimit, &c.standbys, &c.inRecovery, &c.mayCreate,
			&c.maxSlots, &c.freeSlots, &c.spareSlots)
	})
	queries.Queue(publicationQuery, f.publication).QueryRow(func(row pgx.Row) error {
		return row.Scan(&c.version, &c.listed, &c.complete, &c.mayAlter)
	})
	for _, table := range f.tables {
		queries.Queue(treeQuery, table).Query(func(rows pgx.Rows) (err error) {
			c.trees[table], err = pgx.CollectRows(rows, pgx.RowToStructByPos[member])
			return err
		})
	}
	err := f.use(ctx, func(ctx context.Context, conn *pgx.Conn) error { return conn.SendBatch(ctx, &queries).Close() })
	c.version = shortHash(c.version)
	for _, table := range f.tables {
		definitions := []string{table}
		for _, m := range c.trees[table] {
			definitions = append(definitions, m.Definition)
		}
		c.shapes = append(c.shapes, shortHash(definitions...))
	}
	return c, err
}

// toList returns what the publication must name, sorted. Partitions come with their table; children do not.
func (c *catalog) toList() []member {
	var members []member
	for _, tree := range c.trees {
		for i, m := range tree {
			if i == 0 || !m.IsPartition {
				members = append(members, m)
			}
		}
	}
	slices.SortFunc(members, func(a, b member) int { return cmp.Compare(a.OID, b.OID) })
	return slices.CompactFunc(members, func(a, b member) bool { return a.OID == b.OID })
}

func (c *catalog) published() bool {
	return c.complete && slices.EqualFunc(c.toList(), c.listed, func(m member, oid uint32) bool { return m.OID == oid })
}

// publishSQL leaves publish_via_partition_root off, since it would hide the TRUNCATE of one partition.
func (f *postgresFeed) publishSQL(c *catalog) string {
	var tables []string
	for _, m := range c.toList() {
		tables = append(tables, "ONLY "+m.Name)
	}
	return fmt.Sprintf("DROP PUBLICATION IF EXISTS %s; CREATE PUBLICATION %[1]s FOR TABLE %s", f.publication, strings.Join(tables, ", "))
}

// blocksWrites reports whether the publication makes the application's UPDATEs and DELETEs fail.
func (c *catalog) blocksWrites() bool {
	for _, tree := range c.trees {
		if slices.ContainsFunc(tree, member.lacksIdentity) && slices.Contains(c.listed, tree[0].OID) {
			return true
		}
	}
	return false
}

func (m member) lacksIdentity() bool { return m.HasRows && len(m.Identity) == 0 }

var feedAsStandby = regexp.MustCompile(`(?i)(^|[\s,("])(\*|` + feedApplication + `)($|[\s,)"])`)

// countsAsStandby reports whether PostgreSQL would take the feed for a synchronous replica.
// Commits would then wait for the feed, which waits for them.
func (c *catalog) countsAsStandby() bool { return feedAsStandby.MatchString(c.standbys) }

func mend(problem, sql string) error { return errors.New(problem + ": run " + sql + ";") }

// problems returns every reason not to create the feed, one to a line.
func (f *postgresFeed) problems(c *catalog) error {
	if c.inRecovery {
		return errors.New("the server is a standby: name a source whose url leads to the primary")
	}
	const reload = "; SELECT pg_reload_conf()"
	var problems []error
	if c.walLevel != "logical" {
		problems = append(problems, mend("wal_level is "+c.walLevel+", and changing it takes a restart", "ALTER SYSTEM SET wal_level = logical"))
	}
	if c.walLimit == "-1" {
		problems = append(problems, mend("max_slot_wal_keep_size is unlimited, so a forgotten slot would fill the disk",
			"ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'"+reload))
	}
	if c.freeSlots+c.spareSlots == 0 {
		problems = append(problems, mend("no replication slot is free, and adding one takes a restart",
			fmt.Sprint("ALTER SYSTEM SET max_replication_slots = ", c.maxSlots+4)))
	}
	if c.countsAsStandby() {
		problems = append(problems, mend(fmt.Sprintf("synchronous_standby_names is %q, which takes the feed for a replica; with the replicas' names", c.standbys),
			"ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (replica1, replica2)'"+reload))
	}
	for _, t := range f.triggers {
		for _, problem := range t.problems(c.trees[t.Table]) {
			problems = append(problems, fmt.Errorf("line %d: %w", t.Line, problem))
		}
	}
	// Only now: the owner must not be told to publish a table that has no replica identity.
	foreign := func(m member) bool { return !m.Owned }
	if problems == nil && !c.published() && (!c.mayCreate || !c.mayAlter || slices.ContainsFunc(c.toList(), foreign)) {
		return mend(fmt.Sprintf("role %s may not publish the tables; as their owner, in database %s", c.role, c.database), f.publishSQL(c))
	}
	return errors.Join(problems...)
}

func (t trigger) problems(tree []member) (problems []error) {
	if len(tree) == 0 {
		return []error{fmt.Errorf("there is no table %s", t.Table)}
	}
	columns := t.columns()
	for _, column := range columns {
		if !slices.Contains(tree[0].Columns, column) {
			return []error{fmt.Errorf("%s has no column %q, or it is generated: use one of %s", tree[0].Name, column, strings.Join(tree[0].Columns, ", "))}
		}
	}
	for _, m := range tree {
		full := "ALTER TABLE " + m.Name + " REPLICA IDENTITY FULL"
		outside := slices.IndexFunc(columns, func(column string) bool { return !slices.Contains(m.Identity, column) })
		switch {
		case !m.Publishable:
			problems = append(problems, fmt.Errorf("%s is not an ordinary, logged table, so its changes cannot be followed", m.Name))
		case m.lacksIdentity():
			problems = append(problems, mend(m.Name+" has no replica identity, so publishing it would make its UPDATEs fail", full))
		case m.HasRows && outside >= 0:
			problems = append(problems, mend(fmt.Sprintf("column %q is not in the replica identity of %s, so its old value is not sent", columns[outside], m.Name), full))
		}
	}
	return problems
}

func (t trigger) columns() []string {
	if t.Key == nil {
		return nil
	}
	return t.Key.Names()
}
