// Package cell spells values in the one way that every driver shares.
package cell

import (
	"cmp"
	"encoding/json"
	"math"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

// Text is a string.
func Text(text []byte) backend.Cell { return backend.Cell{Kind: backend.Text, Bytes: text} }

// Binary is bytes that need not be text.
func Binary(data []byte) backend.Cell { return backend.Cell{Kind: backend.Binary, Bytes: data} }

// JSON is a number or a document.
func JSON(text []byte) backend.Cell { return backend.Cell{Kind: backend.JSON, Bytes: text} }

// JSONOrText is for text that is usually JSON, but may be a word such as NaN.
func JSONOrText(text []byte) backend.Cell {
	if json.Valid(text) {
		return JSON(text)
	}
	return Text(text)
}

// Bool is true or false.
func Bool(b bool) backend.Cell { return JSON(strconv.AppendBool(nil, b)) }

// Float has the fewest digits that read back as f. JSON has no number for NaN or infinity.
func Float[F float32 | float64](f F) backend.Cell {
	digits, err := json.Marshal(f)
	switch {
	case err == nil:
		return JSON(digits)
	case math.IsNaN(float64(f)):
		return Text([]byte("NaN"))
	case f > 0:
		return Text([]byte("Infinity"))
	}
	return Text([]byte("-Infinity"))
}

// Time is RFC 3339 in UTC.
func Time(t time.Time) backend.Cell { return Text(t.UTC().AppendFormat(nil, time.RFC3339Nano)) }

// Timestamp reads a SQL timestamp, which is in zone unless it ends in an offset. If it has no offset and zone is nil,
// the result has no offset either. What RFC 3339 cannot express, such as infinity or a year BC, stays as the database wrote it.
func Timestamp(text []byte, zone *time.Location) backend.Cell {
	if t, err := time.ParseInLocation(time.DateTime, string(text), cmp.Or(zone, time.UTC)); err == nil {
		if zone == nil {
			return Text(t.AppendFormat(nil, "2006-01-02T15:04:05.999999999"))
		}
		return Time(t)
	}
	for _, layout := range []string{time.DateTime + "-07", time.DateTime + "-07:00", time.DateTime + "-07:00:00"} {
		if t, err := time.Parse(layout, string(text)); err == nil {
			return Time(t)
		}
	}
	return Text(text)
}
