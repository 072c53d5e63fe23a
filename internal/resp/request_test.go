package resp

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
)

var testLimits = RequestLimits{Size: 1000, Arguments: 20, Inline: 100}

// frameRequests feeds input in reads of step bytes, and describes what the framer makes of it.
func frameRequests(t testing.TB, input string, step int) (found []string) {
	var framer RequestFramer
	var buf []byte
	for piece := range slices.Chunk([]byte(input), step) {
		for buf = append(buf, piece...); ; {
			frame, n, err := framer.Next(buf, &testLimits)
			if err != nil {
				return append(found, err.Error())
			}
			if n == 0 {
				break
			}
			if frame != nil {
				args, rest := Args(frame, nil)
				if len(args) == 0 || len(rest) > 0 || !bytes.Equal(AppendCommand(nil, args...), frame) {
					t.Fatalf("%q is not one well-formed command", frame)
				}
				if !slices.EqualFunc(args, framer.Args, bytes.Equal) {
					t.Fatalf("%q was split into %q", frame, framer.Args)
				}
				found = append(found, fmt.Sprintf("%q", args))
			}
			buf = buf[n:]
		}
		if len(buf) > testLimits.Size+2 {
			t.Fatalf("%d bytes of one request are held", len(buf))
		}
	}
	return found
}

var requestCases = []struct{ input, want string }{
	{"*2\r\n$3\r\nGET\r\n$1\r\nk\r\n*1\r\n$4\r\nPING\r\n", `["GET" "k"] ["PING"]`},
	{"*2\r\n$4\r\nECHO\r\n$0\r\n\r\n", `["ECHO" ""]`},
	{"*2\r\n$4\r\nECHO\r\n$4\r\n\r\n\r\n\r\n", `["ECHO" "\r\n\r\n"]`},
	{"*0\r\n*-1\r\n\r\n\n  \r\nPING\n", `["PING"]`},
	{"*1\rx$4\rxPINGxx", `["PING"]`},
	{"*2\r\n$3\r\nGET\r\n$1\r\n", ``},
	{`SET k "a b\x41\n\"" 'it\'s' x"y z"` + "\r\n", `["SET" "k" "a bA\n\"" "it's" "xy z"]`},
	{`ECHO "" '\n' "\xzz"` + "\n", `["ECHO" "" "\\n" "xzz"]`},
	{"$4\r\n", `["$4"]`},
	{"GET \"k\r\n", "Protocol error: unbalanced quotes in request"},
	{"GET \"k\"x\r\n", "Protocol error: unbalanced quotes in request"},
	{"*x\r\n", "Protocol error: invalid multibulk length"},
	{"*01\r\n", "Protocol error: invalid multibulk length"},
	{"*9223372036854775807\r\n", "Protocol error: invalid multibulk length"},
	{"*1\r\n$-1\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n$99999999999999999999\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n:1\r\n", "Protocol error: expected '$', got ':'"},
	{"*1\r\n\r\n", "Protocol error: expected '$', got '\r'"},
	{strings.Repeat("a", 102), "Protocol error: too big inline request"},
	{"*" + strings.Repeat("1", 102), "Protocol error: too big mbulk count string"},
	{"*1\r\n$" + strings.Repeat("1", 102), "Protocol error: too big bulk count string"},
	{"*1\r\n$9223372036854775807\r\nab", "the request is past limits.request_size (1000)"},
	{"*1\r\n$\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n$4x\r\nPING\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n$4294967300\r\nPING\r\n", "the request is past limits.request_size (1000)"},
	{"*1\r\n$18446744073709551620\r\nPING\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n$04\r\nPING\r\n", "Protocol error: invalid bulk length"},
	{"*1\r\n$988\r\n" + strings.Repeat("a", 988) + "\r\n", `["` + strings.Repeat("a", 988) + `"]`},
	{"*1\r\n$989\r\n" + strings.Repeat("a", 989) + "\r\n", "the request is past limits.request_size (1000)"},
	{"*21\r\n" + strings.Repeat("$1\r\na\r\n", 21), "the request is past limits.arguments (20)"},
	{"*21\r\n", "the request is past limits.arguments (20)"},
	{strings.Repeat("a ", 21) + "\n", "the request is past limits.arguments (20)"},
}

func TestRequestsReadTheSameHoweverTheyAreCut(t *testing.T) {
	for _, c := range requestCases {
		for step := 1; step <= len(c.input); step++ {
			if got := strings.Join(frameRequests(t, c.input, step), " "); got != c.want {
				t.Errorf("%q in reads of %d gave %q, want %q", c.input, step, got, c.want)
				break
			}
		}
	}
}

func FuzzRequestFramer(f *testing.F) {
	for _, c := range requestCases {
		f.Add(c.input, uint8(2))
	}
	f.Fuzz(func(t *testing.T, input string, step uint8) {
		whole, cut := frameRequests(t, input, len(input)+1), frameRequests(t, input, int(step)+1)
		// A line that is both too long and wrong may be refused for either.
		if len(whole) != len(cut) || len(whole) > 0 && !slices.Equal(whole[:len(whole)-1], cut[:len(cut)-1]) {
			t.Errorf("whole: %q, cut: %q", whole, cut)
		}
	})
}

func TestParseInt(t *testing.T) {
	for text, want := range map[string]int64{"0": 0, "-1": -1, "9223372036854775807": math.MaxInt64, "-9223372036854775808": math.MinInt64} {
		if got, ok := ParseInt([]byte(text)); !ok || got != want {
			t.Errorf("%s gave %d, %v", text, got, ok)
		}
	}
	for _, text := range []string{"", "-", "-0", "+1", "01", " 1", "1x", "9223372036854775808", "-9223372036854775809", "18446744073709551617"} {
		if _, ok := ParseInt([]byte(text)); ok {
			t.Errorf("%q was accepted", text)
		}
	}
}
