package source

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/policy"
)

// typeCase is a value stored in a column of some type, and what it must look like in JSON.
type typeCase struct{ column, literal, json string }

var commonTypes = []typeCase{
	{"bigint", "9223372036854775807", `9223372036854775807`},
	{"bigint", "-9223372036854775808", `-9223372036854775808`},
	{"smallint", "0", `0`},
	{"int", "NULL", `null`},
	{"decimal(10,2)", "-19.99", `-19.99`},
	{"double precision", "0.1", `0.1`},
	{"double precision", "1234567", `1234567`},
	{"varchar(20)", "'007'", `"007"`},
	{"text", "''", `""`},
	{"text", `'{"a": 1}'`, `"{\"a\": 1}"`},
	{"text", "'<é😀>&\n\t\x01'", `"<é😀>&\n\t\u0001"`},
	{"date", "'2024-02-29'", `"2024-02-29"`},
	{"time", "'13:14:15'", `"13:14:15"`},
}

var postgresTypes = []typeCase{
	{"numeric(40,10)", "123456789012345678901234567890.5", `123456789012345678901234567890.5000000000`},
	{"numeric", "'NaN'", `"NaN"`},
	{"float8", "'-Infinity'", `"-Infinity"`},
	{"float4", "0.1", `0.1`},
	{"boolean", "true", `true`},
	{"boolean", "false", `false`},
	{"bytea", `'\x00ff10'`, `"AP8Q"`},
	{"bytea", `''`, `""`},
	{"json", `'{"b": 1.10, "a": [12345678901234567890]}'`, `{"b":1.10,"a":[12345678901234567890]}`},
	{"jsonb", `'"text"'`, `"text"`},
	{"uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", `"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"`},
	{"timestamp", "'2024-02-29 13:14:15'", `"2024-02-29T13:14:15"`}, // the session is not in UTC
	{"timestamptz", "'2024-02-29 13:14:15.000120+02'", `"2024-02-29T11:14:15.00012Z"`},
	{"timestamptz", "'1800-01-01 00:00:00+00'", `"1800-01-01T00:00:00Z"`}, // an offset with seconds
	{"timestamptz", "'infinity'", `"infinity"`},
	{"interval", "'1 day 2 hours'", `"1 day 02:00:00"`},
	{"inet", "'10.0.0.1/8'", `"10.0.0.1/8"`},
	{"int[]", "'{{1,2,3},{4,NULL,6}}'", `[[1,2,3],[4,null,6]]`},
	{"int[]", "'[5:6]={1,2}'", `[1,2]`},
	{"int[]", "'{}'", `[]`},
	{"text[]", `ARRAY['a,b', 'NULL', NULL, '', '"\']`, `["a,b","NULL",null,"","\"\\"]`},
	{"numeric[]", "'{1.50,NaN}'", `[1.50,"NaN"]`},
	{"bytea[]", `ARRAY['\x00ff10'::bytea]`, `["AP8Q"]`},
	{"jsonb[]", `ARRAY['{"a": true}'::jsonb]`, `[{"a":true}]`},
	{"timestamptz[]", "ARRAY['2024-02-29 13:14:15+00'::timestamptz]", `["2024-02-29T13:14:15Z"]`},
	{"mood", "'glad'", `"glad"`},
	{"mood[]", "'{glad,sad}'", `["glad","sad"]`},
	{"amount", "5", `5`},
	{"amount[]", "'{5}'", `[5]`},
}

// oddDates are those that a union cannot tell apart under some values of sql_mode.
var oddDates = []typeCase{
	{"datetime(3)", "'0000-00-00 00:00:00'", `null`},
	{"date", "'0000-00-00'", `null`},
	{"date", "'2024-00-00'", `"2024-00-00"`},
	{"date", "'2024-02-31'", `"2024-02-31"`},
	{"datetime", "'2024-02-00 01:02:03'", `"2024-02-00 01:02:03"`},
}

var mariaDBTypes = append(slices.Clip(oddDates), []typeCase{
	{"decimal(40,10)", "123456789012345678901234567890.5", `123456789012345678901234567890.5000000000`},
	{"decimal(6,2) zerofill", "0.5", `0.50`},
	{"decimal(6) zerofill", "0", `0`},
	{"bigint unsigned", "18446744073709551615", `18446744073709551615`},
	{"float", "0.1", `0.1`},
	{"boolean", "true", `1`},
	{"tinyint(1)", "2", `2`},
	{"bit(12)", "b'100000001'", `257`},
	{"year", "2024", `2024`},
	{"float", "16777216", `16777216`},
	{"double(9,2)", "1.1", `1.1`},
	{"int(5) zerofill", "7", `7`},
	{"year", "0", `0`},
	{"bit(64)", "~0", `18446744073709551615`},
	{"bit(1)", "1", `1`},
	{"enum('2','1')", "'1'", `"1"`},
	{"double", "-1.7976931348623157e308", `-1.7976931348623157e+308`},
	{"float(7,3)", "1234.567", `1234.567`},
	{"point", "POINT(0, 0)", `"AAAAAAEBAAAAAAAAAAAAAAAAAAAAAAAAAA=="`},
	{"mediumint", "-8388608", `-8388608`},
	{"char(5)", "'a '", `"a"`},
	{"varchar(5)", "'a '", `"a "`},
	{"binary(3)", "'a'", `"YQAA"`},
	{"set('a','b')", "'b,a'", `"a,b"`},
	{"tinytext", "REPEAT('a', 255)", `"` + strings.Repeat("a", 255) + `"`},
	{"time(6)", "'01:02:03.5'", `"01:02:03.500000"`},
	{"blob", "x'00ff10'", `"AP8Q"`},
	{"varbinary(9)", "''", `""`},
	{"varchar(9) collate utf8mb4_bin", "'é'", `"é"`},
	{"varchar(9) character set latin1", "'é'", `"é"`},
	{"enum('glad','sad')", "'sad'", `"sad"`},
	{"timestamp", "'2024-02-29 13:14:15'", `"2024-02-29T13:14:15Z"`},
	{"datetime(6)", "'2024-02-29 13:14:15.000120'", `"2024-02-29T13:14:15.00012Z"`},
	{"time", "'-838:59:59'", `"-838:59:59"`},
	{"uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", `"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"`},
	{"json", `'{"a": 1}'`, `{"a":1}`},
}...)

var sqliteTypes = []typeCase{
	{"real", "9e999", `"Infinity"`},
	{"real", "-9e999", `"-Infinity"`},
	{"boolean", "true", `true`},
	{"bool", "0", `false`},
	{"boolean", "2", `2`},
	{"blob", "x'00ff10'", `"AP8Q"`},
	{"blob", "x''", `""`},
	{"int", "'many'", `"many"`},
	{"json", `'{"b": 1.10, "a": [12345678901234567890]}'`, `{"b":1.10,"a":[12345678901234567890]}`},
	{"json", `CAST('[1]' AS blob)`, `[1]`},
	{"json", `'{broken'`, `"{broken"`},
	{"timestamp", "'2024-02-29 13:14:15'", `"2024-02-29T13:14:15Z"`},
	{"datetime", "'2024-02-29T13:14:15.5+02:00'", `"2024-02-29T11:14:15.5Z"`},
	{"date", "'2024-02-29 13:14:15'", `"2024-02-29T13:14:15Z"`},
	{"datetime", "1709212455", `1709212455`},
	{"datetime", "'soon'", `"soon"`},
}

func TestEveryTypeInJSONAloneAndInABatch_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		if e.name == "postgres" {
			db.Exec(t, `CREATE TYPE mood AS ENUM ('glad', 'sad'); CREATE DOMAIN amount AS int;
				DO $$ BEGIN
					EXECUTE format('ALTER DATABASE %I SET datestyle = German', current_database());
					EXECUTE format('ALTER DATABASE %I SET timezone = ''Asia/Kolkata''', current_database());
				END $$`)
		}
		if e.name == "mariadb" { // MySQL's own default refuses zero dates
			db.DB.SetMaxOpenConns(1)
			db.Exec(t, "SET sql_mode = 'STRICT_TRANS_TABLES,ALLOW_INVALID_DATES'")
		}
		registry := newRegistry(nil) // Its connections serve every case.
		defer registry.Close()
		for i, c := range append(commonTypes, e.types...) {
			t.Run(c.column+"="+c.literal, func(t *testing.T) {
				if e.name == "mariadb" && testenv.IsMySQL() && c.column == "uuid" {
					t.Skip("MySQL has no such type")
				}
				table := "t" + strconv.Itoa(i)
				db.Exec(t, fmt.Sprintf("CREATE TABLE %s (id int, v %s); INSERT INTO %[1]s VALUES (1, %[3]s)", table, c.column, c.literal))
				db.Exec(t, "INSERT INTO "+table+" VALUES (2, NULL)")
				query := "SELECT v FROM " + table + " WHERE id = :id"
				object := activate(t, registry, setup{url: db.URL, query: query}.config(t))
				object.gives("1", `{"v":`+c.json+"}")
				for _, f := range []fixture{object, activate(t, registry, setup{url: db.URL, as: "raw", query: query}.config(t))} {
					if slices.Contains(oddDates, c) {
						f.together("2", "1", "404")
					} else {
						f.batches(e.queriesForThree, "2", "1", "404")
					}
				}
			})
		}
	})
}

func TestRawKeepsBytesAsTheyAre_sqlVersions(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, e engine, db *testenv.Database) {
		binary, literal := "blob", "x'00ff10'"
		if e.name == "postgres" {
			binary, literal = "bytea", `'\x00ff10'`
		}
		db.Exec(t, fmt.Sprintf(`CREATE TABLE t (id int, b %s, j json); INSERT INTO t VALUES (1, %s, '{"a": 1}')`, binary, literal))
		setup{url: db.URL, as: "raw", query: "SELECT b FROM t WHERE id = :id"}.open(t).gives("1", "\x00\xff\x10")
		setup{url: db.URL, as: "raw", query: "SELECT j FROM t WHERE id = :id"}.open(t).gives("1", `{"a": 1}`)
	})
}

func TestPostgresBytesInEscapeFormat(t *testing.T) {
	t.Parallel()
	url := testenv.NewPostgres(t).URL + "&bytea_output=escape"
	setup{url: url, as: "raw", query: `SELECT '\x00ff225c780a41'::bytea WHERE :id > 0`}.open(t).gives("1", "\x00\xff\"\\x\nA")
}

func TestAValuePastTheLimitIsRefusedAtOnce(t *testing.T) {
	rows := newResult(policy.Rows)
	rows.maxSize = 1 << 20
	must(t, rows.SetColumns([]string{"v"}))
	row := []backend.Cell{{Kind: backend.Binary, Bytes: make([]byte, 600<<10)}}
	must(t, rows.AddRow(row))
	if err := rows.AddRow(row); err == nil {
		t.Fatalf("%d bytes were accepted", rows.out.Len())
	}
}
