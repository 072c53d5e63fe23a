package mysql

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
)

// foreignKey is a foreign key of a child table. onDelete and onUpdate are CASCADE, SET NULL or SET DEFAULT,
// or empty for an action that leaves the child's rows alone.
type foreignKey struct {
	columns, parentColumns []string
	parent                 tableName
	onDelete, onUpdate     string
}

const quotedNames = "((?:`(?:[^`]|``)+`(?:, ?|\\.)?)+)"

var (
	foreignKeySyntax = regexp.MustCompile(`FOREIGN KEY \(` + quotedNames + `\) REFERENCES ` + quotedNames + ` \(` + quotedNames + `\)(.*)`)
	actionSyntax     = regexp.MustCompile(`ON (DELETE|UPDATE) (CASCADE|SET NULL|SET DEFAULT)`)
)

// parseForeignKeys reads SHOW CREATE TABLE, because MariaDB's information_schema hides the actions from a user who may only SELECT.
func parseForeignKeys(sql string, s *server, database string) (keys []foreignKey) {
	for _, match := range foreignKeySyntax.FindAllStringSubmatch(sql, -1) {
		key := foreignKey{columns: splitNames(strings.ToLower(match[1])), parent: s.resolve(match[2], database), parentColumns: splitNames(strings.ToLower(match[3]))}
		for _, action := range actionSyntax.FindAllStringSubmatch(match[4], -1) {
			if action[1] == "DELETE" {
				key.onDelete = action[2]
			} else {
				key.onUpdate = action[2]
			}
		}
		keys = append(keys, key)
	}
	return keys
}

// cascade says which changes to a table's rows can go on to a rule's table by foreign keys. The feed must work that out,
// because MariaDB and MySQL before 9.6 log only the parent's row, and not even whether it has children.
type cascade struct {
	rule     *policy.Rule
	onDelete bool
	onUpdate []string // of any of these columns
}

// addCascades adds a cascade to each ancestor of child whose changes can cause the changes to child that effect describes.
// With anyColumn, an update of any of child's columns counts.
func addCascades(child *table, effect cascade, anyColumn bool, find func(tableName) (*table, error)) error {
	for _, key := range child.foreignKeys {
		columnsMatter := anyColumn || slices.ContainsFunc(key.columns, func(name string) bool { return slices.Contains(effect.onUpdate, name) })
		cause := cascade{rule: effect.rule, onDelete: key.onDelete == "CASCADE" && effect.onDelete || strings.HasPrefix(key.onDelete, "SET") && columnsMatter}
		if key.onUpdate != "" && columnsMatter {
			cause.onUpdate = key.parentColumns
		}
		if !cause.onDelete && cause.onUpdate == nil {
			continue
		}
		parent, err := find(key.parent)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(parent.cascades, cause.equal) {
			continue // foreign keys may form a cycle
		}
		parent.cascades = append(parent.cascades, cause)
		if err := addCascades(parent, cause, false, find); err != nil {
			return err
		}
	}
	return nil
}

func (c cascade) equal(other cascade) bool {
	return c.rule == other.rule && c.onDelete == other.onDelete && slices.Equal(c.onUpdate, other.onUpdate)
}
