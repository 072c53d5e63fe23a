package policy

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
)

// escaper encodes a variable's value as its place requires, given the text before and after it.
type escaper func(before, value, after string) string

var variable = regexp.MustCompile(`\$\{([A-Za-z_]\w*)(\}?)`)

// expand replaces each ${NAME} in text. The values that it inserts are not expanded again.
func expand(text string, escape escaper) (string, []error) {
	var b strings.Builder
	var errs []error
	done := 0
	for _, m := range variable.FindAllStringSubmatchIndex(text, -1) {
		name, closed := text[m[2]:m[3]], m[4] < m[5]
		value, set := os.LookupEnv(name)
		if !closed {
			errs = append(errs, errors.New("has a malformed variable: write ${NAME}, with no default value"))
		} else if !set {
			errs = append(errs, fmt.Errorf("the environment variable %s is not set: set it before the proxy starts, or write the value here", name))
		}
		b.WriteString(text[done:m[0]])
		b.WriteString(escape(text[:m[0]], value, text[m[1]:]))
		done = m[1]
	}
	return b.String() + text[done:], errs
}

func verbatim(_, value, _ string) string { return value }

var (
	beforeUserinfo   = regexp.MustCompile(`://[^/?]*$`)
	afterUserinfo    = regexp.MustCompile(`^[^/?]*@`)
	beforeQueryValue = regexp.MustCompile(`[?&]\w+=[^&]*$`)
	// In a URL's userinfo a + is not a space, so a space must be %20. A colon is left unescaped, so that a variable may hold
	// user:password.
	queryToUserinfo = strings.NewReplacer("+", "%20", "%3A", ":")
)

// escapeInURL percent-encodes a variable in a URL's userinfo or query value, so that a password may hold any character.
// Elsewhere a variable may stand for any part of the URL, or for all of it, and is inserted unchanged.
func escapeInURL(before, value, after string) string {
	switch {
	case beforeUserinfo.MatchString(before) && afterUserinfo.MatchString(after):
		return queryToUserinfo.Replace(url.QueryEscape(value))
	case beforeQueryValue.MatchString(before):
		return strings.ReplaceAll(url.QueryEscape(value), "+", "%20")
	}
	return value
}
