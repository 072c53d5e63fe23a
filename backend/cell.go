package backend

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"math"
	"strconv"
	"time"
	"unicode/utf8"
)

// cell is one column of one row, in a form that is the same for every database. The zero cell is NULL.
type cell struct {
	kind  cellKind
	bytes []byte // the value under as: raw
}

// cellKind says how a cell's bytes are written in JSON.
type cellKind int

const (
	nullKind   cellKind = iota
	textKind            // as a string
	binaryKind          // as a base64 string
	jsonKind            // as they are: a number, a boolean or a document
)

func intCell(n int64) cell { return cell{jsonKind, strconv.AppendInt(nil, n, 10)} }

func boolCell(b bool) cell { return cell{jsonKind, strconv.AppendBool(nil, b)} }

// floatCell has the fewest digits that read back as f. JSON has no number for NaN or infinity.
func floatCell[F float32 | float64](f F) cell {
	digits, err := json.Marshal(f)
	switch {
	case err == nil:
		return cell{jsonKind, digits}
	case math.IsNaN(float64(f)):
		return cell{textKind, []byte("NaN")}
	case f > 0:
		return cell{textKind, []byte("Infinity")}
	}
	return cell{textKind, []byte("-Infinity")}
}

// jsonOrText is for text that is usually JSON, but may be a word such as NaN.
func jsonOrText(text []byte) cell {
	if json.Valid(text) {
		return cell{jsonKind, text}
	}
	return cell{textKind, text}
}

func timeCell(t time.Time) cell { return cell{textKind, t.UTC().AppendFormat(nil, time.RFC3339Nano)} }

// timestampCell reads a SQL timestamp, which is in zone unless it ends in an offset. What RFC 3339
// cannot say, such as infinity or a year BC, stays as the database wrote it.
func timestampCell(text []byte, zone *time.Location) cell {
	for _, layout := range []string{time.DateTime, time.DateTime + "-07", time.DateTime + "-07:00", time.DateTime + "-07:00:00"} {
		if t, err := time.ParseInLocation(layout, string(text), zone); err == nil {
			return timeCell(t)
		}
	}
	return cell{textKind, text}
}

func (c cell) writeJSON(out *bytes.Buffer) error {
	if c.kind != binaryKind && !utf8.Valid(c.bytes) {
		return errors.New("the text is not UTF-8: cast it to a binary type")
	}
	switch c.kind {
	case nullKind:
		out.WriteString("null")
	case textKind:
		writeJSONString(out, string(c.bytes))
	case binaryKind:
		writeJSONString(out, base64.StdEncoding.EncodeToString(c.bytes))
	case jsonKind:
		return json.Compact(out, c.bytes)
	}
	return nil
}

func writeJSONString(out *bytes.Buffer, s string) {
	encoder := json.NewEncoder(out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(s)       // neither a string nor a Buffer can fail it
	out.Truncate(out.Len() - 1) // Encode's newline
}
