package command

import "strings"

// GlobPrefix returns the text with which every name that matches a Redis glob starts.
func GlobPrefix(glob string) string {
	if end := strings.IndexAny(glob, `*?[\`); end >= 0 {
		return glob[:end]
	}
	return glob
}

// MatchGlob reports whether KEYS with this glob would list name. It takes time in proportion to the product of their lengths at worst.
func MatchGlob(glob, name string) bool {
	// After a mismatch, the last star takes one more byte.
	star, afterStar := "", -1
	for at := 0; at < len(name); {
		if strings.HasPrefix(glob, "*") {
			glob = glob[1:]
			star, afterStar = glob, at
		} else if rest, ok := matchByte(glob, name[at]); ok {
			glob, at = rest, at+1
		} else if afterStar >= 0 {
			afterStar++
			glob, at = star, afterStar
		} else {
			return false
		}
	}
	return strings.Trim(glob, "*") == ""
}

// matchByte matches c against the first element of a glob, which must not be a star.
func matchByte(glob string, c byte) (rest string, ok bool) {
	switch {
	case glob == "":
		return "", false
	case glob[0] == '\\' && len(glob) > 1:
		return glob[2:], glob[1] == c
	case glob[0] != '[':
		return glob[1:], glob[0] == '?' || glob[0] == c
	}
	class, negated := strings.CutPrefix(glob[1:], "^")
	for class != "" && class[0] != ']' {
		switch {
		case class[0] == '\\' && len(class) > 1:
			ok, class = ok || class[1] == c, class[2:]
		case len(class) > 2 && class[1] == '-':
			ok, class = ok || min(class[0], class[2]) <= c && c <= max(class[0], class[2]), class[3:]
		default:
			ok, class = ok || class[0] == c, class[1:]
		}
	}
	return strings.TrimPrefix(class, "]"), ok != negated
}
