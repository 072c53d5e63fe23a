package resp

import "bytes"

// The functions in this file take complete replies that a ReplyFramer has checked. Their results borrow from their arguments.

// Cut splits concatenated replies into the first and the rest.
func Cut(replies []byte) (first, rest []byte) {
	end := 0
	for left := 1; left > 0 && end < len(replies); left-- {
		line := firstLine(replies[end:])
		body, children, _ := header(line)
		end += len(line) + body
		left += children
	}
	return replies[:end:end], replies[end:]
}

// Split splits concatenated replies.
func Split(replies []byte) [][]byte {
	var all [][]byte
	for len(replies) > 0 {
		var first []byte
		first, replies = Cut(replies)
		all = append(all, first)
	}
	return all
}

// Contents returns the elements of an aggregate, still concatenated. A map's keys and values alternate. It returns nil for any
// other reply.
func Contents(reply []byte) []byte {
	line := firstLine(reply)
	if _, children, _ := header(line); children == 0 {
		return nil
	}
	return reply[len(line):]
}

// Elements returns the elements of an aggregate.
func Elements(reply []byte) [][]byte { return Split(Contents(reply)) }

// Text returns what a string, number or error says, and nil for a null.
func Text(reply []byte) []byte {
	if IsNull(reply) || len(reply) < 3 {
		return nil
	}
	switch reply[0] {
	case '$', '!':
		return reply[len(firstLine(reply)) : len(reply)-2]
	case '=':
		return reply[min(len(firstLine(reply))+len("txt:"), len(reply)-2) : len(reply)-2]
	}
	return reply[1 : len(reply)-2]
}

// Texts returns the Text of each element of an aggregate. They are copies.
func Texts(reply []byte) (texts []string) {
	for _, element := range Elements(reply) {
		texts = append(texts, string(Text(element)))
	}
	return texts
}

// Int returns the integer in a number or string reply.
func Int(reply []byte) (int64, bool) { return ParseInt(Text(reply)) }

// Sum adds up integer replies.
func Sum(replies [][]byte) (total int64) {
	for _, reply := range replies {
		n, _ := Int(reply)
		total += n
	}
	return total
}

// IsNull reports whether reply is a null of either protocol.
func IsNull(reply []byte) bool {
	return len(reply) >= 3 && (reply[0] == '_' || reply[1] == '-' && (reply[0] == '$' || reply[0] == '*'))
}

// IsError reports whether reply is an error.
func IsError(reply []byte) bool { return len(reply) > 0 && (reply[0] == '-' || reply[0] == '!') }

// HasCode reports whether reply is an error that starts with code.
func HasCode(reply []byte, code string) bool {
	return len(reply) > len(code) && reply[0] == '-' && string(reply[1:1+len(code)]) == code
}

// IsRefusal reports whether Redis's access rules turned the command down.
func IsRefusal(reply []byte) bool { return HasCode(reply, "NOPERM") || HasCode(reply, "NOAUTH") }

// IsOwnError reports whether reply is an error that the proxy raised, not Redis.
func IsOwnError(reply []byte) bool { return HasCode(reply, ownPrefix) }

// FirstError returns the first error among replies, or nil.
func FirstError(replies [][]byte) []byte {
	for _, reply := range replies {
		if IsError(reply) {
			return reply
		}
	}
	return nil
}

func firstLine(b []byte) []byte { return b[:bytes.IndexByte(b, '\n')+1] }
