package postgres

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
	"github.com/cacheproxy/cacheproxy/policy"
)

const firstUserOID = "16384" // lower ones are built in

// schema is what the catalog says of the things that a query's tree names. Its maps go by OID.
type schema struct {
	// These come of stampQuery.
	Relations []relation
	Functions []function

	// These come of schemaQuery.
	Columns map[string][]attribute // by attnum, with those that are dropped
	// Families names the types whose values compare alike. It lacks those that nothing is known of.
	Families map[string]string
	// Equalities has the operators that are the = of one family.
	Equalities []string
	// Inexact has the collations under which different texts can be equal.
	Inexact []string
	// Descendants names the partitions and children of Relations, at any depth.
	Descendants []string
}

type relation struct {
	OID, Name, Kind string
	Unfollowable    string // what it, or one of its partitions or children, is instead of a logged table
	Unsearchable    string
	Definition      string
}

type function struct {
	Name, Signature, Volatility, Definition string
	BuiltIn                                 bool
}

type attribute struct {
	Name, SQL, Type, Collation string
	Indexed, Unlogged, Integer bool // the last is for a numeric with no digits after the point
	MadeOf                     []string
}

// stampQuery describes the given relations and functions, so that the result changes with any of their definitions.
//
//   - It leaves out the xmin of pg_class, which TRUNCATE, VACUUM FULL and GRANT change too.
//   - The xmin of the row type reveals a renaming that has been undone.
//   - A name is printed with its schema once another table hides it in the search path.
//   - The indexes are outside the definition: a new index renews the derivation, but clears no rule.
const stampQuery = `
SELECT json_build_object('Relations', (SELECT json_agg(r ORDER BY oid) FROM (
	SELECT c.oid, c.oid::regclass AS name, relkind AS kind,
		CASE WHEN c.oid < ` + firstUserOID + ` THEN 'a system catalog' WHEN relkind IN ('r', 'p', 'f') THEN (
			WITH RECURSIVE tree(oid) AS (SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
			SELECT min(CASE WHEN relkind = 'f' THEN 'a foreign table' WHEN relpersistence <> 'p' THEN 'an unlogged table' END)
			FROM tree JOIN pg_class USING (oid)
		) END AS unfollowable,
		CASE WHEN row_security_active(c.oid) THEN 'has row-level security'
			WHEN NOT has_table_privilege(c.oid, 'SELECT') THEN 'the role may not read as a whole' END AS unsearchable,
		concat_ws(' ', c.oid, c.oid::regclass, relrowsecurity, relforcerowsecurity, row_security_active(c.oid),
			CASE WHEN relkind = 'v' THEN concat(relowner, reloptions) END, (SELECT xmin FROM pg_type WHERE oid = reltype),
			ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
			ARRAY(SELECT xmin FROM pg_rewrite WHERE ev_class = c.oid AND ev_type = '1'),
			ARRAY(SELECT concat(xmin, ARRAY(SELECT role = 0 OR pg_has_role(nullif(role, 0), 'USAGE') FROM unnest(polroles) role))
				FROM pg_policy WHERE polrelid = c.oid ORDER BY oid)) AS definition,
		relhassubclass, ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid AND indisvalid ORDER BY 1) AS indexes
	FROM pg_class c WHERE c.oid = ANY ($1::oid[]) AND relkind NOT IN ('i', 'I', 'c')
) r), 'Functions', (SELECT json_agg(f ORDER BY signature) FROM (
	SELECT proname AS name, p.oid::regprocedure::text AS signature, p.oid < ` + firstUserOID + ` AS builtin, concat(p.oid, ' ', p.xmin) AS definition,
		CASE WHEN prokind = 'a' AND p.oid >= ` + firstUserOID + ` THEN (
			SELECT max(step.provolatile::text) FROM pg_aggregate JOIN pg_proc step ON step.oid IN (aggtransfn, aggfinalfn) WHERE aggfnoid = p.oid
		) ELSE provolatile::text END AS volatility
	FROM pg_proc p WHERE p.oid = ANY ($2::oid[])
) f))`

// schemaQuery describes the columns, types and operators of a query. A domain over an enum gets no family, nor does citext
// outside the search path, because a lookup would find no = for them. A generated column of a table with partitions
// gets no MadeOf, because each partition may have its own expression.
const schemaQuery = `
WITH RECURSIVE base(oid, base) AS (
	SELECT oid, oid FROM pg_type WHERE oid = ANY ($2::oid[] || ARRAY(
		SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($1::oid[])
		UNION SELECT unnest(ARRAY[oprleft, oprright]) FROM pg_operator WHERE oid = ANY ($3::oid[])))
	UNION SELECT base.oid, typbasetype FROM base JOIN pg_type t ON t.oid = base AND typtype = 'd'
), family(oid, name) AS (
	SELECT base.oid, CASE
		WHEN base IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) THEN 'integer'
		WHEN base IN ('text'::regtype, 'varchar'::regtype) THEN 'text'
		WHEN typtype = 'e' AND base = base.oid THEN 'enum ' || base
		WHEN typtype = 'b' AND base < ` + firstUserOID + ` OR typtype = 'b' AND typname = 'citext' AND pg_type_is_visible(base) THEN typname::text END
	FROM base JOIN pg_type t ON t.oid = base AND typtype <> 'd'
), descendant(oid) AS (
	SELECT inhrelid FROM pg_inherits WHERE inhparent = ANY ($1::oid[])
	UNION SELECT inhrelid FROM pg_inherits JOIN descendant ON inhparent = descendant.oid
)
SELECT json_build_object(
	'Descendants', ARRAY(SELECT oid::regclass FROM descendant),
	'Families', (SELECT json_object_agg(oid, name) FROM family WHERE name IS NOT NULL),
	'Inexact', ARRAY(SELECT oid FROM pg_collation WHERE NOT collisdeterministic),
	'Equalities', ARRAY(
		SELECT o.oid FROM pg_operator o JOIN family l ON l.oid = oprleft JOIN family r ON r.oid = oprright JOIN pg_proc p ON p.oid = oprcode
		WHERE o.oid = ANY ($3::oid[]) AND oprname = '=' AND oprcanmerge AND (oprleft = oprright OR l.name = r.name)
			AND (o.oid < ` + firstUserOID + ` OR prosrc = 'citext_eq')),
	'Columns', (SELECT json_object_agg(c.oid, ARRAY(
		SELECT json_build_object('Name', attname, 'SQL', quote_ident(attname), 'Type', atttypid, 'Collation', attcollation,
			'Unlogged', attisdropped OR attgenerated <> '',
			'Integer', atttypid = 'numeric'::regtype AND atttypmod >= 4 AND (atttypmod - 4) & 65535 = 0,
			'Indexed', EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indpred IS NULL AND indkey[0] = a.attnum),
			'MadeOf', CASE WHEN attgenerated <> '' AND NOT relhassubclass THEN ARRAY(
				SELECT part.attname FROM pg_attrdef JOIN pg_attribute part ON part.attrelid = adrelid AND part.attnum > 0
				WHERE adrelid = c.oid AND adnum = a.attnum AND strpos(adbin::text, format(':varattno %s ', part.attnum)) > 0 ORDER BY part.attnum) END)
		FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum
	)) FROM pg_class c WHERE c.oid = ANY ($1::oid[]) AND relkind IN ('r', 'p')))`

// Most of the built-in functions that are stable depend only on the session's settings. These do not.
var (
	readsClock = regexp.MustCompile(`^(now|age|timeofday|(transaction|statement|clock)_timestamp)$`)
	readsState = regexp.MustCompile(`^(pg_|has_|txid_|to_reg|current_setting|enum_(first|last|range))|_(to_xml|description)`)
)

// survey sorts what the query reads into the tables to follow, what cannot be seen to change, and what rules the query out.
func (s *schema) survey() (tables, unseen []string, refusal error) {
	for _, r := range s.Relations {
		switch {
		case r.Unfollowable != "":
			refusal = errors.Join(refusal, fmt.Errorf(
				"the query reads %s, which is or includes %s, whose changes PostgreSQL does not send: write entries for its other tables by hand", r.Name, r.Unfollowable))
		case r.Kind == "r" || r.Kind == "p":
			tables = append(tables, r.Name)
		case r.Kind == "m":
			unseen = append(unseen, "the materialized view "+r.Name)
		case r.Kind == "S":
			unseen = append(unseen, "the sequence "+r.Name)
		}
	}
	for _, f := range s.Functions {
		switch {
		case f.Volatility == "i":
		case !f.BuiltIn:
			unseen = append(unseen, "the function "+f.Signature+", which may read tables")
		case readsClock.MatchString(f.Name):
			unseen = append(unseen, theClock)
		case f.Volatility == "v" || readsState.MatchString(f.Name) && f.Name != "pg_typeof":
			unseen = append(unseen, "the function "+f.Signature)
		}
	}
	return tables, unseen, refusal
}

func (s *schema) version() string {
	var definitions []string
	for _, r := range s.Relations {
		definitions = append(definitions, r.Definition)
	}
	for _, f := range s.Functions {
		definitions = append(definitions, f.Definition)
	}
	return feedtext.Hash(definitions...)
}

// table returns nil for a relation of another kind.
func (s *schema) table(oid string) *derive.Table {
	attributes, isTable := s.Columns[oid]
	i := slices.IndexFunc(s.Relations, func(r relation) bool { return r.OID == oid })
	if !isTable || i < 0 {
		return nil
	}
	r := s.Relations[i]
	table := &derive.Table{Name: r.Name, SQL: r.Name, Unsearchable: r.Unsearchable}
	for _, a := range attributes {
		table.Columns = append(table.Columns, derive.Column{
			Name: a.Name, SQL: a.SQL, Kind: s.kind(a), Indexed: a.Indexed, Unlogged: a.Unlogged, MadeOf: a.MadeOf,
		})
	}
	return table
}

// kind says how a column compares. No text parameter ties to a number, a uuid or a date, since many texts are read as the same value.
func (s *schema) kind(a attribute) derive.Kind {
	k := derive.Kind{Name: s.Families[a.Type]}
	switch {
	case slices.Contains(s.Inexact, a.Collation): // Such a collation may equate texts that the index of spellings does not.
		return derive.Kind{}
	case k.Name == "integer" || a.Integer:
		k.Spells = []policy.ParamType{policy.Int}
	case k.Name == "uuid":
		k.Spells = []policy.ParamType{policy.UUID}
	case k.Name == "text" || strings.HasPrefix(k.Name, "enum "):
		k.Spells, k.ByBytes = []policy.ParamType{policy.Int, policy.UUID, policy.Text}, true
	case k.Name == "citext" || k.Name == "bpchar":
		k.Spells = []policy.ParamType{policy.Text}
	}
	return k
}
