package policy

import (
	neturl "net/url"
	"regexp"
	"strings"
)

var (
	schemePrefix  = regexp.MustCompile(`^\s*([A-Za-z][\w+.:-]*)://`)
	passwordParam = regexp.MustCompile(`(?i)(password|passwd|pwd)\s*=`)
	nextParam     = regexp.MustCompile(`&\w+=|$`)
)

// Redact returns url with any password masked, in the userinfo and in password= parameters. The URL need not be valid or
// properly escaped, so when in doubt Redact masks too much.
func Redact(url string) string {
	secret := make([]bool, len(url))
	hide := func(from, to int) {
		for i := from; i < to; i++ {
			secret[i] = true
		}
	}
	hide(userinfoPassword(url))
	for _, m := range passwordParam.FindAllStringIndex(url, -1) {
		hide(m[1], m[1]+nextParam.FindStringIndex(url[m[1]:])[0])
	}

	var b strings.Builder
	for i := range len(url) {
		if !secret[i] {
			b.WriteByte(url[i])
		} else if i == 0 || !secret[i-1] {
			b.WriteString("xxxxx")
		}
	}
	return b.String()
}

// userinfoPassword returns the widest span that could be the userinfo's password.
func userinfoPassword(url string) (from, to int) {
	scheme := schemePrefix.FindString(url)
	from, to = len(scheme), strings.LastIndexByte(url, '@')
	if to < 0 {
		if _, err := neturl.Parse(url); err == nil {
			return 0, 0
		}
		to = len(url) // perhaps cut short before the @
	}
	if colon := strings.IndexByte(url[from:to], ':'); colon >= 0 {
		return from + colon + 1, to
	}
	if to < len(url) && !strings.Contains(scheme, "sql") && !strings.HasPrefix(scheme, "postgres") {
		return from, to // redis-cli reads redis://word@host as a password
	}
	return 0, 0
}
