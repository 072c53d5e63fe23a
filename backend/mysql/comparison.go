package mysql

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

// operand is the kind of thing that a parameter must equal.
type operand int

const (
	otherOperand operand = iota // or the parameter is in no equality
	textOperand
	numberOperand
)

// operands has an operand for each :name of a query.
type operands struct {
	kinds []operand
	found time.Time
}

var numberSyntax = regexp.MustCompile(`^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$`)

// noNumber is bound in place of text that is no number. It is beyond every integer type, and no real column will hold it.
// NULL would not do, because NOT IN and NOT (a = b) must still be true.
const noNumber = "7.3194620581736492e63"

// matchOperands returns the values to bind. The server compares text with a number as numbers, so that 42abc equals 42.
// So an int that is compared with text is bound as text, and text such as 42abc that is compared with a number is bound
// as noNumber. This covers only a parameter that stands by itself beside = or in an IN list.
func (c *conn) matchOperands(ctx context.Context, s backend.Statement) ([]policy.Arg, error) {
	known := c.operands[s.Query.SQL]
	if time.Since(known.found) > typesLife {
		known = operands{found: time.Now()}
		_, names := s.Query.Bind(func(int, string) string { return "" })
		for n := range names {
			kind, err := c.findOperand(ctx, s.Query, n+1)
			if err != nil {
				return nil, err
			}
			known.kinds = append(known.kinds, kind)
		}
		c.operands[s.Query.SQL] = known
	}
	args := slices.Clone(s.Args)
	for i, arg := range args {
		switch known.kind(i) {
		case textOperand:
			if arg.Type == policy.Int {
				args[i].Type = policy.Text
			}
		case numberOperand:
			if isNoNumber(arg) {
				args[i].Text = noNumber
			}
		case otherOperand:
		}
	}
	return args, nil
}

// kind returns what the value at index i is compared with. The values of a batch_query all share its one :name.
func (o operands) kind(i int) operand { return o.kinds[min(i, len(o.kinds)-1)] }

func isNoNumber(arg policy.Arg) bool {
	return arg.Type != policy.Int && arg.Text != "" && !numberSyntax.MatchString(arg.Text)
}

// doubtOperands makes matchOperands ask the server again if it would replace a value of s by noNumber. The column may
// have become text since the last answer, and the row would then be cached as not found.
//
// Other values rely on an answer for typesLife. The server prepares a statement anew after ALTER TABLE without saying so,
// and to ask before every load would double its round trips. Until then, 42 and 42abc may find each other's rows.
func (c *conn) doubtOperands(s backend.Statement) {
	known, asked := c.operands[s.Query.SQL]
	for i, arg := range s.Args {
		if asked && known.kind(i) == numberOperand && isNoNumber(arg) {
			delete(c.operands, s.Query.SQL)
		}
	}
}

// findOperand asks the server what the nth :name is compared with, and runs nothing. It prepares the query with two strings
// of conflicting collations in the parameter's place, which is an error only if they would be compared as text.
func (c *conn) findOperand(ctx context.Context, q policy.Query, nth int) (operand, error) {
	sql, _ := q.Bind(func(n int, _ string) string {
		if n == nth {
			return "\x00"
		}
		return "?"
	})
	i := slices.IndexFunc(equalities, func(e equality) bool { return e.syntax.MatchString(sql) })
	if i < 0 {
		return otherOperand, nil
	}
	between := func(low, high string) string {
		return equalities[i].syntax.ReplaceAllString(sql, fmt.Sprintf(equalities[i].asRange, low, high))
	}
	kind, err := otherOperand, c.tryPrepare(ctx, between("'1' COLLATE utf8mb4_roman_ci", "'1' COLLATE utf8mb4_esperanto_ci"))
	switch conflict := errorNumber(err) == errCollationMix; {
	case conflict && c.mariaDB:
		kind = textOperand
	case conflict: // MySQL also reports the conflict for JSON and times, but warns if those are compared with a word.
		var warning string
		if err = c.tryPrepare(ctx, between("'x'", "'x'")); err == nil {
			warning, err = c.QueryText(ctx, "SHOW WARNINGS")
		}
		if err == nil && warning == "" {
			kind = textOperand
		}
	case err == nil && c.mariaDB: // MariaDB also accepts times and UUIDs. Its error for a comparison with a row names the type.
		err = c.tryPrepare(ctx, strings.Replace(sql, "\x00", "ROW(1, 1)", 1))
		if errorNumber(err) == errOperandTypes && numberType.MatchString(err.Error()) {
			kind = numberOperand
		}
	case err == nil:
		kind = numberOperand
	}
	if c.Rejects(err, backend.Statement{}) { // the query itself will show whether it is at fault
		return kind, nil
	}
	return kind, err
}

func (c *conn) tryPrepare(ctx context.Context, sql string) error {
	prepared, err := c.Driver.PrepareContext(ctx, sql)
	if err != nil {
		return err
	}
	return prepared.Close()
}

var numberType = regexp.MustCompile(`\b((tiny|small|medium|big)?int|decimal|double|float|year|bit)\b`)

// equality is one way to write that a parameter equals another operand. A NUL byte stands for the parameter.
type equality struct {
	syntax  *regexp.Regexp
	asRange string // replaces the match by a BETWEEN of the other operand and two values
}

const (
	gap = `(?:\s|/\*[^*]*\*/|(?:#|--[ \t])[^\n]*(?:\n|$))*`
	// operandEnd is what can follow a whole operand. Anything else may be an operator, whose result is what is compared.
	operandEnd = gap + `(?:$|[),;]|&&|(?i:AND|OR|XOR|WHEN|THEN|ELSE|END|AS|ASC|DESC|FROM|JOIN|STRAIGHT_JOIN|INNER|CROSS|LEFT|RIGHT|NATURAL|ON|SET|` +
		`WHERE|GROUP|HAVING|WINDOW|ORDER|LIMIT|OFFSET|FETCH|FOR|LOCK|UNION|EXCEPT|INTERSECT|RETURNING)\b)`
)

var equalities = []equality{
	{regexp.MustCompile(`([^<>!:])=` + gap + `(?:\x00|\(\s*\x00\s*\))(` + operandEnd + `)`), "${1} BETWEEN %s AND %s ${2}"},
	{regexp.MustCompile(`(?i)\bIN\s*\((?:[^()]*,)?` + gap + `\x00` + gap + `(?:,[^()]*)?\)`), " BETWEEN %s AND %s"},
	{regexp.MustCompile(`(?i)([(,]|\b(?:WHERE|ON|HAVING|WHEN|AND|OR))` + gap + `\x00` + gap + `=`), "${1} %s BETWEEN %s AND "},
}
