package server

import "github.com/cacheproxy/cacheproxy/internal/resp"

const maxUpcoming = 32

// lookahead is the dispatcher's view of the bytes behind the current command.
type lookahead struct {
	behind []byte
	named  int // commands, counting the current one, that Upcoming has been through
	keys   [][]byte
}

// lookFrom is called for each command, with what follows it.
func (l *lookahead) lookFrom(behind []byte) { l.behind, l.named = behind, max(l.named-1, 0) }

func (l *lookahead) stopLooking() {
	clear(l.keys[:cap(l.keys)])
	l.behind, l.named = nil, 0
}

// Upcoming implements feature.Client.
func (l *lookahead) Upcoming() [][]byte {
	if l.named > 0 {
		return nil
	}
	l.keys = l.keys[:0]
	for rest := l.behind; len(l.keys) < maxUpcoming; {
		key, behind, ok := resp.Peek(rest)
		if !ok {
			break
		}
		l.keys, rest = append(l.keys, key), behind
	}
	l.named = 1 + len(l.keys)
	return l.keys
}
