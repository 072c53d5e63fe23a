package resp

import (
	"encoding/hex"
	"strings"
)

// splitInline splits a command typed as one line, with Redis's quoting rules.
func splitInline(line []byte) (args [][]byte, ok bool) {
	for {
		for len(line) > 0 && isSpace(line[0]) {
			line = line[1:]
		}
		if len(line) == 0 {
			return args, true
		}
		arg := []byte{}
		for len(line) > 0 && !strings.ContainsRune(" \n\r\t", rune(line[0])) {
			c := line[0]
			line = line[1:]
			if c == '"' || c == '\'' {
				if arg, line, ok = appendQuoted(arg, line, c); !ok {
					return nil, false
				}
				break
			}
			arg = append(arg, c)
		}
		args = append(args, arg)
	}
}

// appendQuoted reads up to the closing quote, which must end the argument.
func appendQuoted(arg, line []byte, quote byte) (_, rest []byte, ok bool) {
	for len(line) > 0 {
		c, width := line[0], 1
		switch {
		case c == quote:
			return arg, line[1:], len(line) == 1 || isSpace(line[1])
		case c != '\\' || len(line) == 1:
		case quote == '"':
			c, width = unescape(line)
		case line[1] == '\'':
			c, width = '\'', 2
		}
		arg, line = append(arg, c), line[width:]
	}
	return nil, nil, false
}

func unescape(s []byte) (c byte, width int) {
	if len(s) >= 4 && s[1] == 'x' {
		if b, err := hex.AppendDecode(nil, s[2:4]); err == nil {
			return b[0], 4
		}
	}
	if i := strings.IndexByte("nrtba", s[1]); i >= 0 {
		return "\n\r\t\b\a"[i], 2
	}
	return s[1], 2
}

func isSpace(c byte) bool { return c == ' ' || '\t' <= c && c <= '\r' }
