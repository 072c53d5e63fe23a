package backend

import (
	"bytes"
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"
)

// postgresReader makes a cell of a value that is not NULL. The cell may share the value's bytes.
type postgresReader func(value []byte) (cell, error)

func (r postgresReader) read(value []byte) (cell, error) {
	if value == nil {
		return cell{}, nil
	}
	return r(value)
}

// elementTypeQuery gives the type of an array's elements, with domains resolved, and no row for
// any other type. Only the catalog knows this of an array of enums or domains.
const elementTypeQuery = `
WITH RECURSIVE element(oid, base) AS (
	SELECT e.oid, e.typbasetype FROM pg_catalog.pg_type a JOIN pg_catalog.pg_type e ON e.oid = a.typelem
	WHERE a.oid = $1 AND a.typoutput = 'pg_catalog.array_out'::regproc AND e.typdelim = ','
	UNION ALL
	SELECT t.oid, t.typbasetype FROM element JOIN pg_catalog.pg_type t ON t.oid = element.base
)
SELECT oid FROM element WHERE base = 0`

// newPostgresReader returns the reader for a column's type, and the format to ask the server for.
func newPostgresReader(ctx context.Context, conn *pgconn.PgConn, oid uint32) (reader postgresReader, format int16, err error) {
	if oid == pgtype.ByteaOID {
		return func(value []byte) (cell, error) { return cell{binaryKind, value}, nil }, pgtype.BinaryFormatCode, nil
	}
	reader, known := postgresScalar(oid)
	if known {
		return reader, pgtype.TextFormatCode, nil
	}
	found := conn.ExecParams(ctx, elementTypeQuery, [][]byte{strconv.AppendUint(nil, uint64(oid), 10)}, nil, nil, nil).Read()
	if found.Err != nil || len(found.Rows) == 0 {
		return reader, pgtype.TextFormatCode, found.Err
	}
	elementOID, err := strconv.ParseUint(string(found.Rows[0][0]), 10, 32)
	element, _ := postgresScalar(uint32(elementOID))
	return postgresArray(element), pgtype.TextFormatCode, err
}

// postgresScalar returns the reader for a type's text form. An unknown type stays text.
func postgresScalar(oid uint32) (reader postgresReader, known bool) {
	switch oid {
	case pgtype.BoolOID:
		return func(value []byte) (cell, error) { return boolCell(string(value) == "t"), nil }, true
	case pgtype.Int2OID, pgtype.Int4OID, pgtype.Int8OID, pgtype.OIDOID, pgtype.JSONOID, pgtype.JSONBOID:
		return func(value []byte) (cell, error) { return cell{jsonKind, value}, nil }, true
	case pgtype.NumericOID, pgtype.Float4OID, pgtype.Float8OID:
		return func(value []byte) (cell, error) { return jsonOrText(value), nil }, true
	case pgtype.TimestampOID, pgtype.TimestamptzOID:
		return func(value []byte) (cell, error) { return timestampCell(value, time.UTC), nil }, true
	case pgtype.ByteaOID:
		types := pgtype.NewMap()
		return func(value []byte) (cell, error) {
			c := cell{kind: binaryKind}
			err := types.Scan(oid, pgtype.TextFormatCode, value, &c.bytes)
			return c, err
		}, true
	}
	known = oid == pgtype.TextOID || oid == pgtype.VarcharOID || oid == pgtype.UUIDOID || oid == pgtype.DateOID
	return func(value []byte) (cell, error) { return cell{textKind, value}, nil }, known
}

func postgresArray(element postgresReader) postgresReader {
	types := pgtype.NewMap()
	return func(value []byte) (cell, error) {
		var array pgtype.Array[pgtype.Text]
		if err := types.Scan(pgtype.TextArrayOID, pgtype.TextFormatCode, value, &array); err != nil {
			return cell{}, err
		}
		if len(array.Elements) == 0 {
			return cell{jsonKind, []byte("[]")}, nil
		}
		var out bytes.Buffer
		err := writeArray(&out, array.Dims, array.Elements, element)
		return cell{jsonKind, out.Bytes()}, err
	}
}

// writeArray nests one JSON array for each dimension.
func writeArray(out *bytes.Buffer, dims []pgtype.ArrayDimension, elements []pgtype.Text, element postgresReader) error {
	if len(dims) == 0 {
		if !elements[0].Valid {
			return cell{}.writeJSON(out)
		}
		c, err := element([]byte(elements[0].String))
		if err != nil {
			return err
		}
		return c.writeJSON(out)
	}
	separator, stride := byte('['), len(elements)/int(dims[0].Length)
	for ; len(elements) > 0; elements = elements[stride:] {
		out.WriteByte(separator)
		separator = ','
		if err := writeArray(out, dims[1:], elements[:stride], element); err != nil {
			return err
		}
	}
	out.WriteByte(']')
	return nil
}
