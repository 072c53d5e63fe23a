package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// publishGenerated keeps a stored generated column in a replica identity from making PostgreSQL 18 refuse UPDATEs and DELETEs.
const publishGenerated = "(publish_generated_columns = stored)"

// toList returns the tables that the publication must name, sorted. Publishing a table covers its partitions,
// but not the tables that inherit from it.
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

// firstSafeMinor has the minor releases of May 2025, by major version. Before them, a stream that had decoded a transaction
// from before a table was published could go on leaving out that table's changes.
var firstSafeMinor = map[int]int{14: 18, 15: 13, 16: 9, 17: 5}

// slotsOutliveAlter reports whether a slot can be kept when its publication changes.
func (c *catalog) slotsOutliveAlter() bool {
	major, minor := c.serverVersion/10000, c.serverVersion%10000
	return major >= 14 && minor >= firstSafeMinor[major]
}

// publishSQL returns the SQL that creates or alters the publication. It leaves publish_via_partition_root off,
// since that would hide the TRUNCATE of one partition.
func (f *feed) publishSQL(c *catalog) string {
	var tables []string
	for _, m := range c.toList() {
		tables = append(tables, "ONLY "+m.Name)
	}
	if c.complete {
		return fmt.Sprintf("ALTER PUBLICATION %s SET TABLE %s", f.publication, strings.Join(tables, ", "))
	}
	sql := fmt.Sprintf("DROP PUBLICATION IF EXISTS %s; CREATE PUBLICATION %[1]s FOR TABLE %s", f.publication, strings.Join(tables, ", "))
	if c.publishesGenerated {
		sql += " WITH " + publishGenerated
	}
	return sql
}

// publish makes the publication name the tables, if need be. It returns the catalog as that leaves it.
func (f *feed) publish(ctx context.Context, c *catalog) (*catalog, error) {
	if c.published() {
		return c, nil
	}
	if err := f.exec(ctx, f.publishSQL(c)); err != nil {
		return nil, err
	}
	return f.readCatalog(ctx)
}

// hazard is a publication of any proxy that makes the application's UPDATEs and DELETEs fail, or would after one ALTER TABLE.
// PostgreSQL refuses those on a published table that has no replica identity, or an unpublished generated column in it.
type hazard struct {
	Publication string
	Owned       bool
	MustDrop    bool // a table has no replica identity, or one with a virtual column, which cannot be published
	Blocks      bool // writes fail already
}

// Only PostgreSQL 18 and later have pubgencols, hence to_jsonb.
const hazardsQuery = `
WITH RECURSIVE published(publication, oid) AS (
	SELECT prpubid, prrelid FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
	WHERE pubname ~ '^cacheproxy_[0-9a-f]{12}$' AND (pubupdate OR pubdelete)
	UNION
	SELECT publication, c.oid FROM published JOIN pg_inherits ON inhparent = published.oid JOIN pg_class c ON c.oid = inhrelid AND relispartition
), tables(publication, unpublishable, stored_in_identity, stored_or_full) AS (
	SELECT publication, cardinality(identity) = 0 OR 'v' = ANY (identity), 's' = ANY (identity), stored OR relreplident = 'f'
	FROM published JOIN pg_class c USING (oid), LATERAL (
		SELECT coalesce(array_agg(attgenerated::text) FILTER (WHERE ` + inIdentity + `), '{}'),
			count(*) FILTER (WHERE NOT attisdropped AND attgenerated = 's') > 0
		FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0
	) a(identity, stored)
	WHERE relkind = 'r'
)
SELECT pubname::text, pg_has_role(pubowner, 'USAGE'), bool_or(unpublishable), bool_or(unpublishable OR stored_in_identity)
FROM tables JOIN pg_publication p ON p.oid = publication
WHERE unpublishable OR stored_or_full AND to_jsonb(p)->>'pubgencols' = 'n'
GROUP BY pubname, pubowner`

func (h hazard) repairSQL() string {
	if h.MustDrop {
		return "DROP PUBLICATION IF EXISTS " + h.Publication
	}
	return "ALTER PUBLICATION " + h.Publication + " SET " + publishGenerated
}

func (h hazard) advice() error {
	verb := "can make"
	if h.Blocks {
		verb = "makes"
	}
	return feedtext.Advise(fmt.Sprintf("publication %s %s a table's UPDATEs and DELETEs fail", h.Publication, verb), h.repairSQL())
}

// repairPublications removes the hazards that the role owns, and returns the catalog as that leaves it.
// It fails if the feed's own publication still blocks writes.
func (f *feed) repairPublications(ctx context.Context) (*catalog, error) {
	c, err := f.readCatalog(ctx)
	repaired := false
	for _, h := range c.hazards {
		if h.Owned {
			err, repaired = errors.Join(err, f.exec(ctx, h.repairSQL())), true
		} else if h.Blocks && h.Publication == f.publication {
			err = errors.Join(err, h.advice(), f.problems(c))
		}
	}
	if err != nil || !repaired {
		return c, err
	}
	return f.readCatalog(ctx)
}
