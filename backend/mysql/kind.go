package mysql

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/backend/internal/derive"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	// plainCollations are the collations that are specific to no language. The index of spellings finds all the texts
	// that they treat as equal, which it does not for one such as latin1_swedish_ci.
	plainCollations = regexp.MustCompile(`^(utf8(mb[34])?|ascii|latin1)_((general|general_mysql500|unicode|unicode_520|0900|uca1400)_)?(nopad_)?(bin|(a[is]_)?c[is])$`)
	byteCollations  = []string{"utf8mb4_nopad_bin", "utf8mb4_0900_bin"}
	scaleSyntax     = regexp.MustCompile(`(\d+)\)`)
)

// kind says how the column compares. A parameter ties to it only if a row's value tells the key.
// That rules out a date or an ENUM, for example, since several keys would load one row.
func (c column) kind() derive.Kind {
	scale := "0"
	if match := scaleSyntax.FindStringSubmatch(c.sqlType); match != nil {
		scale = match[1]
	}
	switch {
	case c.typeName == "varbinary" || strings.HasSuffix(c.typeName, "blob"):
		return derive.Kind{ByBytes: true}
	case !c.printable() || c.typeName == "bit" || c.typeName == "year": // 24 equals the year 2024
		return derive.Kind{}
	case integerBits[c.typeName] > 0 || c.typeName == "decimal" && scale == "0":
		return derive.Kind{Name: "integer", Spells: []policy.ParamType{policy.Int}}
	case c.typeName == "uuid":
		return derive.Kind{Name: c.typeName, Spells: []policy.ParamType{policy.UUID}}
	case c.collation == "":
		return derive.Kind{Name: c.typeName + "(" + scale + ")"}
	}
	kind := derive.Kind{Name: c.collation, ByBytes: !c.hasSpellings()}
	if c.typeName == "enum" { // Foreign keys go by a label's number, and MySQL's indexes take '1' for the first label.
		kind.Name += " " + c.sqlType
	} else if plainCollations.MatchString(c.collation) {
		kind.Spells = []policy.ParamType{policy.Text, policy.UUID}
	}
	return kind
}

// hasSpellings reports whether the column holds text, and may take different bytes for equal.
func (c column) hasSpellings() bool {
	return c.collation != "" && (c.typeName == "char" || c.typeName == "enum" || !slices.Contains(byteCollations, c.collation))
}
