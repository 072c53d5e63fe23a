package proxytest

import (
	"os"
	"regexp"
	"testing"
)

// Block returns the first code block of a language on a page of the manual, for a test in a package directly under internal.
func Block(t testing.TB, page, language string) string {
	t.Helper()
	text, err := os.ReadFile("../../docs/" + page)
	found := regexp.MustCompile("(?s)```" + language + "\n(.*?)```").FindSubmatch(text)
	if found == nil {
		t.Fatalf("%s has no %s block: %v", page, language, err)
	}
	return string(found[1])
}

// WithSource returns a configuration from the manual with url in place of its PostgreSQL's.
func WithSource(yaml, url string) string {
	return regexp.MustCompile(`postgres://[^\s"]+`).ReplaceAllLiteralString(yaml, url)
}
