package resp

import (
	"slices"
	"strings"
	"testing"
)

var wholeReplies = []string{
	"+OK\r\n", "+\r\n", "-ERR no\r\n", ":-5\r\n", "$-1\r\n", "*-1\r\n", "*0\r\n", "$0\r\n\r\n", "$4\r\n\r\n+\n\r\n",
	"*3\r\n:7\r\n*2\r\n:8\r\n*0\r\n:9\r\n", "_\r\n", ",1.5\r\n", "#t\r\n", "(123456789012345678901234567890\r\n",
	"!3\r\nERR\r\n", "=5\r\ntxt:a\r\n", "%1\r\n+k\r\n~2\r\n:1\r\n:2\r\n", "%0\r\n", ">2\r\n+invalidate\r\n_\r\n",
	"|1\r\n+ttl\r\n:3\r\n$1\r\nv\r\n", "*2\r\n|0\r\n:1\r\n|1\r\n+a\r\n+b\r\n*1\r\n:2\r\n",
}

func frameReplies(input string, step int) (found []string) {
	framer := ReplyFramer{MaxNesting: 3}
	var buf []byte
	for piece := range slices.Chunk([]byte(input), step) {
		for buf = append(buf, piece...); ; {
			n, tooDeep, err := framer.Next(buf)
			if err != nil {
				return append(found, "malformed")
			}
			if n == 0 {
				break
			}
			if found = append(found, string(buf[:n])); tooDeep {
				found[len(found)-1] = "too deep"
			}
			buf = buf[n:]
		}
	}
	return found
}

func TestRepliesEndWhereTheyShouldHoweverTheyAreCut(t *testing.T) {
	stream := strings.Join(wholeReplies, "")
	for step := 1; step <= len(stream); step++ {
		if got := frameReplies(stream, step); !slices.Equal(got, wholeReplies) {
			t.Fatalf("in reads of %d: %q", step, got)
		}
	}
	for i, reply := range Split([]byte(stream)) {
		if string(reply) != wholeReplies[i] {
			t.Errorf("Split gave %q, want %q", reply, wholeReplies[i])
		}
	}
}

func TestAReplyThatIsTooDeepLeavesTheNextOneWhole(t *testing.T) {
	deep := strings.Repeat("*2\r\n", 50) + strings.Repeat(":1\r\n", 51)
	if got := frameReplies(deep+"+OK\r\n", 7); !slices.Equal(got, []string{"too deep", "+OK\r\n"}) {
		t.Errorf("got %q", got)
	}
}

func TestASkippedReplyIsNotKept(t *testing.T) {
	large := "*2\r\n$1000\r\n" + strings.Repeat("x", 1000) + "\r\n:12345\r\n"
	framer := ReplyFramer{MaxNesting: 3}
	var buf []byte
	for piece := range slices.Chunk([]byte(large+"+OK\r\n"), 9) {
		buf = append(buf, piece...)
		if n, _, _ := framer.Next(buf); n > 0 {
			if rest := string(buf[n:]); rest != "+OK\r\n"[:min(len(rest), 5)] {
				t.Errorf("the next reply starts %q", rest)
			}
			return
		}
		if buf = buf[framer.Skip(len(buf)):]; len(buf) > 9 {
			t.Fatalf("%d bytes are kept", len(buf))
		}
	}
	t.Error("the reply never ended")
}

func FuzzReplyFramer(f *testing.F) {
	for _, reply := range append(wholeReplies, "$9223372036854775807\r\n", "*9223372036854775807\r\n", "%-1\r\n", "?\r\n", "\n") {
		f.Add(reply+"+OK\r\n", uint8(1))
	}
	f.Fuzz(func(t *testing.T, input string, step uint8) {
		whole, cut := frameReplies(input, len(input)+1), frameReplies(input, int(step)+1)
		if !slices.Equal(whole, cut) {
			t.Fatalf("whole: %q, cut: %q", whole, cut)
		}
		for _, reply := range whole {
			if reply == "malformed" || reply == "too deep" {
				continue
			}
			if first, rest := Cut([]byte(reply)); len(rest) > 0 {
				t.Errorf("Cut ends %q after %q", reply, first)
			}
			for _, element := range append(Elements([]byte(reply)), []byte(reply)) {
				Text(element)
			}
		}
	})
}
