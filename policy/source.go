package policy

import "time"

// defaultMaxConcurrent leaves more than half of a pool of 20, which is PgBouncer's default, to the application.
const defaultMaxConcurrent = 8

// Source is where read-through rules load from.
type Source struct {
	Name          string
	URL           string // empty for Custom; may hold a password: show it only through Redact
	Driver        Driver
	MaxConcurrent int
	Timeout       time.Duration // for one query, including the time to connect
	// AllowUnlimitedWAL lets invalidate_on create a replication slot although the server does not limit the WAL that a slot
	// keeps. Such a slot can fill the disk.
	AllowUnlimitedWAL bool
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

// readSource adds a source even if its URL is wrong. That source has no driver, and the rules that name it report no further
// problem.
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
		read(s.get("allow_unlimited_wal"), &source.AllowUnlimitedWAL, parseBool)
	})
}
