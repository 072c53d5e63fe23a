package sqlconn

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	asDigits = "REPLACE(:%[1]s, '-', '') in place of :%[1]s"
	asBytes  = "UNHEX(REPLACE(:%[1]s, '-', '')) in place of :%[1]s, or UUID_TO_BIN(:%[1]s, 1) if that is how it was stored"
)

// packedUUIDs says what to write for each type of column that holds a UUID in another form than a key's.
var packedUUIDs = map[string]string{
	"binary(16)": asBytes, "varbinary(16)": asBytes, "blob": asBytes, "blob(16)": asBytes, "tinyblob": asBytes,
	"char(32)": asDigits, "varchar(32)": asDigits,
}

// checkUUIDs refuses a statement that compares a uuid parameter with a column of a type in packedUUIDs.
// The database would find no row, and report no error.
func (c *Conn) checkUUIDs(ctx context.Context, s backend.Statement) error {
	for _, compared := range s.Query.Comparisons() {
		if !slices.ContainsFunc(s.Args, func(arg policy.Arg) bool { return arg.Name == compared.Param && arg.Type == policy.UUID }) {
			continue
		}
		declared, err := c.packedType(ctx, compared)
		if err != nil {
			return err
		}
		if declared != "" {
			return fmt.Errorf("column %[2]s is %[3]s, which a uuid's text does not match: write "+packedUUIDs[declared],
				compared.Param, compared.Column, declared)
		}
	}
	return nil
}

// packedType returns the column's type if it is among packedUUIDs in every table that the column may belong to.
func (c *Conn) packedType(ctx context.Context, compared policy.Comparison) (packed string, _ error) {
	for _, table := range compared.Tables {
		declared, err := c.QueryText(ctx, c.dialect.ColumnTypeQuery(table.Schema, table.Name, compared.Column))
		if declared = strings.ToLower(declared); err != nil || declared != "" && packedUUIDs[declared] == "" {
			return "", err
		} else if declared != "" {
			packed = declared
		}
	}
	return packed, nil
}
