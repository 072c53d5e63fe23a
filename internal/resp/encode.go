package resp

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/redcon"
)

const ownPrefix = "ERR cacheproxy: "

// OK is the reply +OK. It must not be changed.
var OK = []byte("+OK\r\n")

// These are requests that several packages send. They must not be changed.
var (
	Ping    = Command("PING")
	Asking  = Command("ASKING")
	Multi   = Command("MULTI")
	Exec    = Command("EXEC")
	Discard = Command("DISCARD")
)

// AppendCommand appends args as a request.
func AppendCommand[T string | []byte](b []byte, args ...T) []byte {
	b = redcon.AppendArray(b, len(args))
	for _, arg := range args {
		b = redcon.AppendBulk(b, []byte(arg))
	}
	return b
}

// Command encodes args as a request.
func Command(args ...string) []byte { return AppendCommand(nil, args...) }

// Millis formats a duration as an argument in whole milliseconds.
func Millis(d time.Duration) string { return strconv.FormatInt(d.Milliseconds(), 10) }

// Args splits a frame from a RequestFramer or from AppendCommand, reusing buf.
// It also returns what follows the frame. Both borrow from frame.
func Args(frame []byte, buf [][]byte) (args [][]byte, rest []byte) {
	// redcon trusts the lengths in a frame, which is safe here because the frame is known to be well formed.
	_, args, _, rest, _ = redcon.ReadNextCommand(frame, buf)
	return args, rest
}

// ErrorReply is an error reply as a Go error.
type ErrorReply string

func (e ErrorReply) Error() string { return strings.TrimPrefix(string(Text([]byte(e))), ownPrefix) }

// Err returns the first error among replies as an ErrorReply, or nil.
func Err(replies ...[]byte) error {
	if reply := FirstError(replies); reply != nil {
		return ErrorReply(reply)
	}
	return nil
}

// Error encodes err as a reply. An ErrorReply is returned unchanged. Any other error gets the prefix that marks it as the
// proxy's own.
func Error(err error) []byte {
	if reply, ok := err.(ErrorReply); ok { //nolint:errorlint // one that is wrapped has words of the proxy's added
		return []byte(reply)
	}
	return redcon.AppendError(nil, ownPrefix+err.Error())
}

// Errorf is Error with a formatted cause.
func Errorf(format string, args ...any) []byte { return Error(fmt.Errorf(format, args...)) }

// Null returns the null string of a protocol version.
func Null(protocol int) []byte {
	if protocol == 3 {
		return []byte("_\r\n")
	}
	return redcon.AppendNull(nil)
}

// Array returns an array of replies that are already encoded.
func Array(elements [][]byte) []byte {
	b := redcon.AppendArray(nil, len(elements))
	for _, element := range elements {
		b = append(b, element...)
	}
	return b
}

// Is reports whether Redis would read arg as the keyword word: it ignores letter case, and anything after a NUL. word must be
// lower-case ASCII.
func Is(arg []byte, word string) bool {
	if len(arg) > len(word) && arg[len(word)] == 0 {
		arg = arg[:len(word)]
	}
	if len(arg) != len(word) {
		return false
	}
	for i, c := range arg {
		if Lower(c) != word[i] {
			return false
		}
	}
	return true
}

// Lower folds ASCII letters only, as Redis does.
func Lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

// NullArray returns EXEC's reply after a watched key has changed.
func NullArray(protocol int) []byte {
	if protocol == 3 {
		return Null(3)
	}
	return []byte("*-1\r\n")
}
