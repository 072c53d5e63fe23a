package policy

import (
	"errors"
	"strings"
	"time"
)

const defaultMaxConcurrent = 16

// Source is where read-through rules load from.
type Source struct {
	Name          string
	URL           string // empty for Custom; may hold a password: show it only through Redact
	Driver        Driver
	MaxConcurrent int
	Timeout       time.Duration // queueing included
}

// Driver is the kind of a source.
type Driver int

// The drivers. The loader of a Custom source comes from the Go program that
// embeds the proxy.
const (
	Postgres Driver = iota + 1
	MySQL
	SQLite
	Custom
)

func (d Driver) String() string {
	return [...]string{Postgres: "postgres", MySQL: "mysql", SQLite: "sqlite", Custom: "custom"}[d]
}

// readSource keeps even a wrong source, with no driver, so that its rules do
// not report it again.
func (c *Config) readSource(name string, from setting) {
	source := &Source{Name: name, MaxConcurrent: defaultMaxConcurrent, Timeout: defaultTimeout}
	c.Sources[name] = source
	from.section(func(s *section) {
		url, custom := s.get("url"), false
		if read(s.get("custom"), &custom, parseBool); custom {
			source.Driver = Custom
			url.refuse("with custom: true")
		} else {
			var address sourceAddress
			readURL(url.required("url: postgres://app@localhost/shop"), &address, s.reader.parseSourceURL)
			source.URL, source.Driver = address.url, address.driver
		}
		read(s.get("max_concurrent"), &source.MaxConcurrent, intFrom(1))
		read(s.get("timeout"), &source.Timeout, parseDuration)
	})
}

// sourceAddress is what a source's URL says.
type sourceAddress struct {
	url    string
	driver Driver
}

var serverDrivers = map[string]Driver{"postgres": Postgres, "postgresql": Postgres, "mysql": MySQL}

func (r *reader) parseSourceURL(s string) (sourceAddress, error) {
	s = strings.TrimSpace(s)
	scheme, rest, _ := strings.Cut(s, ":")
	scheme = strings.ToLower(scheme)
	if scheme == "sqlite" {
		return r.parseSQLite(rest)
	}
	driver, known := serverDrivers[scheme]
	if !known || !strings.HasPrefix(rest, "//") {
		return sourceAddress{}, errors.New("is not a database URL: write postgres://user:password@host/db, mysql://user:password@host/db or sqlite:path")
	}
	_, err := parseURL(s)
	return sourceAddress{scheme + ":" + rest, driver}, err
}

func (r *reader) parseSQLite(rest string) (sourceAddress, error) {
	path := strings.TrimPrefix(rest, "//")
	if strings.Contains(path, "?") {
		return sourceAddress{}, errors.New("takes no options for SQLite: end it before the ?")
	}
	if path == "" || path == ":memory:" || strings.HasPrefix(path, "file:") {
		return sourceAddress{}, errors.New("names no database file: write sqlite:path, such as sqlite:shop.db")
	}
	return sourceAddress{"sqlite:" + r.resolve(path), SQLite}, nil
}
