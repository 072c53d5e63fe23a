package postgres

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/backend/internal/feedtext"
)

// problems returns every reason not to create the feed, one to a line.
func (f *feed) problems(c *catalog) error {
	if c.inRecovery {
		return errors.New("the server is a standby: name a source whose url leads to the primary")
	}
	problems := f.serverProblems(c)
	for _, table := range f.tables {
		problems = append(problems, f.tableProblems(c, table)...)
	}
	// The advice to publish comes only when nothing else is wrong, since publishing an unfit table would make its writes fail.
	foreign := func(m member) bool { return !m.Owned }
	if problems == nil && !c.published() && (!c.mayCreate || !c.mayAlter || slices.ContainsFunc(c.toList(), foreign)) {
		return feedtext.Advise(fmt.Sprintf("role %s may not publish the tables; as their owner, in database %s", c.role, c.database), f.publishSQL(c))
	}
	return errors.Join(problems...)
}

func (f *feed) serverProblems(c *catalog) (problems []error) {
	const reload = "; SELECT pg_reload_conf()"
	add := func(problem, setting, onRDS string) {
		if c.onRDS { // which allows no ALTER SYSTEM
			problems = append(problems, fmt.Errorf("%s: set %s in the parameter group", problem, onRDS))
		} else {
			problems = append(problems, feedtext.Advise(problem+"; as a superuser", "ALTER SYSTEM SET "+setting))
		}
	}
	if c.walLevel != "logical" {
		add("wal_level is "+c.walLevel+", and a change takes effect only when PostgreSQL is restarted", "wal_level = logical", "rds.logical_replication = 1")
	}
	if c.walLimit == "-1" && !f.source.AllowUnlimitedWAL {
		add("max_slot_wal_keep_size is unlimited, so a forgotten slot would fill the disk (to accept that, give the source allow_unlimited_wal: true)",
			"max_slot_wal_keep_size = '10GB'"+reload, "max_slot_wal_keep_size = 10240")
	}
	if c.freeSlots+c.proxySlots == 0 {
		more := fmt.Sprint("max_replication_slots = ", c.maxSlots+4)
		add("no replication slot is free, and adding one takes a restart", more, more)
	}
	if c.countsAsStandby() {
		const named = "synchronous_standby_names = 'ANY 1 (replica1, replica2)'"
		add(fmt.Sprintf("synchronous_standby_names is %q, which takes the feed for a replica, so name the replicas", c.standbys), named+reload, named)
	}
	return problems
}

var feedAsStandby = regexp.MustCompile(`(?i)(^|[\s,("])(\*|` + feedApplication + `)($|[\s,)"])`)

// countsAsStandby reports whether PostgreSQL would take the feed for a synchronous replica.
// Commits would then wait for the feed, which waits for them.
func (c *catalog) countsAsStandby() bool { return feedAsStandby.MatchString(c.standbys) }

func (c *catalog) replicationAdvice() error {
	if c.onRDS {
		return feedtext.Advise("the role may not replicate", "GRANT rds_replication TO "+c.role)
	}
	return feedtext.Advise("the role may not replicate; as a superuser", "ALTER ROLE "+c.role+" REPLICATION")
}

// tableProblems takes the triggers of a table together, since one replica identity must serve them all.
func (f *feed) tableProblems(c *catalog, table string) (problems []error) {
	tree := c.trees[table]
	var line int
	var columns []string
	for _, t := range f.triggers {
		if t.Table != table {
			continue
		}
		// Only a written entry is refused if the replica identity lacks a column of its key. A derived entry clears its rule instead.
		if line = t.Line; t.Query == nil {
			columns = append(columns, without(t.KeyColumns(), columns)...)
		}
		if len(tree) == 0 {
			return []error{fmt.Errorf("line %d: there is no table %s", line, table)}
		}
		if missing := without(t.RowColumns(), tree[0].Columns); len(missing) > 0 && t.Query == nil {
			return []error{fmt.Errorf("line %d: %s has no column %q, or it is generated: use one of %s",
				line, tree[0].Name, missing[0], strings.Join(tree[0].Columns, ", "))}
		}
	}
	for _, m := range tree {
		if problem := c.memberProblem(m, columns); problem != nil {
			problems = append(problems, fmt.Errorf("line %d: %w", line, problem))
		}
	}
	return problems
}

// warnings names the tables whose replica identity lacks a column of a derived key, or one of an entry's columns.
func (f *feed) warnings(c *catalog) (warnings []string) {
	for _, table := range f.tables {
		for _, m := range c.trees[table] {
			var problem, clears string // clears is a problem that makes a rule be cleared, and is reported first
			var columns []string
			for _, t := range f.triggers {
				if t.Table == table && m.HasRows {
					needed, lack := m.lacks(t)
					columns, problem = append(columns, without(needed, columns)...), cmp.Or(problem, lack)
					if len(without(t.KeyColumns(), m.Identity)) > 0 {
						clears = cmp.Or(clears, lack)
					}
				}
			}
			if problem != "" {
				warnings = append(warnings, c.identityAdvice(m, columns, cmp.Or(clears, problem), "columns").Error())
			}
		}
	}
	return warnings
}

// lacks returns the columns whose old values a trigger can use. If the replica identity lacks one of them,
// problem says what that costs.
func (m member) lacks(t backend.Trigger) (needed []string, problem string) {
	needed = t.RowColumns()
	if t.Query != nil && len(without(m.Columns, needed)) == 0 { // Nearly every UPDATE changes one of them anyway.
		needed = t.KeyColumns()
	}
	needed = without(needed, without(needed, m.Columns))
	outside, effect := without(needed, m.Identity), "every UPDATE invalidates in spite of columns"
	switch {
	case len(outside) == 0:
		return needed, ""
	case slices.Contains(t.KeyColumns(), outside[0]):
		effect = "every UPDATE and DELETE clears rule " + t.Rule.Name
	case t.Query != nil:
		effect = "an UPDATE of columns that the query does not read invalidates too"
	}
	return needed, fmt.Sprintf("line %d: column %q is not in the replica identity of %s, so its old value is not sent, and %s", t.Line, outside[0], m.Name, effect)
}

func (c *catalog) memberProblem(m member, columns []string) error {
	outside := without(columns, m.Identity)
	switch {
	case !m.Publishable:
		return fmt.Errorf("%s is not an ordinary, logged table, so its changes cannot be followed", m.Name)
	case !m.HasRows:
		return nil
	case len(m.Identity) == 0:
		return c.identityAdvice(m, columns, m.Name+" has no replica identity, so publishing it would make its UPDATEs fail", "key")
	case m.FullIdentity && m.HasVirtual:
		return c.identityAdvice(m, columns, m.Name+" has a virtual column in its replica identity, so publishing it would make its UPDATEs fail", "key")
	case len(outside) > 0:
		return c.identityAdvice(m, columns, fmt.Sprintf("column %q is not in the replica identity of %s, so its old value is not sent", outside[0], m.Name), "key")
	}
	return nil
}

// identityAdvice finds a replica identity that holds the columns. Where virtual columns exist, FULL is the last
// choice: a published table that has both cannot be written, and such a column may be added at any time.
func (c *catalog) identityAdvice(m member, columns []string, problem, setting string) error {
	alter := "ALTER TABLE " + m.Name + " REPLICA IDENTITY "
	extra := without(columns, m.PrimaryKey)
	switch {
	case m.PrimaryKey != nil && len(extra) == 0:
		return feedtext.Advise(problem, alter+"DEFAULT")
	case m.PrimaryKey != nil && c.publishesGenerated && len(without(extra, m.Indexable)) == 0:
		var quoted []string
		for _, column := range slices.Concat(m.PrimaryKey, extra) {
			quoted = append(quoted, pgx.Identifier{column}.Sanitize())
		}
		index := "cacheproxy_identity_" + feedtext.Hash(append(quoted, m.Name)...)
		return feedtext.Advise(problem, fmt.Sprintf("CREATE UNIQUE INDEX CONCURRENTLY %s ON %s (%s); %sUSING INDEX %[1]s", index, m.Name, strings.Join(quoted, ", "), alter))
	case !m.HasVirtual:
		return feedtext.Advise(problem, alter+"FULL")
	case m.PrimaryKey == nil:
		return errors.New(problem + ", and its virtual column rules out FULL: give it a primary key")
	}
	return fmt.Errorf("%s, and its virtual column rules out FULL: make %q NOT NULL and at most 256 characters long, or leave %s out",
		problem, without(extra, m.Indexable)[0], setting)
}

// without returns the names that are not among the others.
func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}
