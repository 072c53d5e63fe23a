package policy

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
)

// Overrides are the command line's flags. Those that are not empty replace the
// file's settings.
type Overrides struct {
	Listen   string
	Admin    string
	RedisURL string
}

// ReadFile reads the configuration at path, or starts from the defaults if path
// is empty. Wrong settings and overrides give an error of type [Problems].
func ReadFile(path string, overrides Overrides) (*Config, error) {
	if path == "" {
		return parse("", nil, overrides)
	}
	file, err := os.Open(path) //nolint:gosec // the operator names the file
	if err != nil {
		return nil, fmt.Errorf("reading the configuration: %w", err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if err != nil {
		return nil, fmt.Errorf("reading the configuration: %w", err)
	}
	return parse(path, data, overrides)
}

// Parse reads data as the content of the file name, from whose folder relative
// paths start. Its error is of type [Problems].
func Parse(name string, data []byte) (*Config, error) {
	return parse(name, data, Overrides{})
}

func parse(name string, data []byte, overrides Overrides) (*Config, error) {
	r, c := &reader{file: name, unexpanded: map[string]string{}}, Default()
	if root := r.document(data); root != nil {
		setting{reader: r, node: root, line: root.line}.section(func(s *section) { c.read(s, overrides) })
	}
	if len(r.problems) > 0 {
		slices.SortStableFunc(r.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
		return nil, r.problems
	}
	if len(r.unexpanded) > 0 {
		c.unexpanded = r.unexpanded
	}
	return c, nil
}

// read reads the top level of the file. The rules come last, because they refer to the sources and to redis.url's database.
func (c *Config) read(s *section, overrides Overrides) {
	listen, admin := s.get("listen"), s.get("admin")
	read(listen, &c.Listen, s.reader.parseListen)
	// A relative path in a flag starts from the working directory. A reader with no file resolves paths that way.
	override(s.reader, "--listen", overrides.Listen, &c.Listen, new(reader).parseListen)
	read(admin, &c.Admin, parseAdmin)
	override(s.reader, "--admin", overrides.Admin, &c.Admin, parseAdmin)
	if c.Admin == c.Listen && !strings.HasSuffix(c.Admin, ":0") {
		admin.failf("is the address that listen has too: give each its own port")
	}
	s.get("tls").section(c.readTLS)
	read(s.get("protected_mode"), &c.ProtectedMode, parseBool)
	read(s.get("drain_delay"), &c.DrainDelay, parseDurationOrZero)
	if slices.Contains(c.Redis.read(s.get("redis"), overrides.RedisURL), c.Listen) {
		listen.failf("is Redis's own address, so the proxy would relay to itself: listen on another port")
	}
	s.get("limits").section(c.Limits.read)
	read(s.get("local_memory"), &c.LocalMemory, parseSize)
	s.get("sources").entries(c.readSource)
	c.readRules(s.get("rules").items())
}

// override is like read, for a command-line flag. It reports false if the flag is given and invalid.
func override[T any](r *reader, flag, text string, dst *T, parse func(string) (T, error)) bool {
	if text == "" {
		return true
	}
	value, err := parse(text)
	if err != nil {
		r.problems = append(r.problems, Problem{Path: flag, Message: err.Error()})
		return false
	}
	*dst = value
	return true
}

func (c *Config) readTLS(s *section) {
	c.TLS = &TLS{}
	read(s.get("cert").required("cert: server.pem"), &c.TLS.Cert, s.reader.parsePath)
	read(s.get("key").required("key: server-key.pem"), &c.TLS.Key, s.reader.parsePath)
	read(s.get("client_ca"), &c.TLS.ClientCA, s.reader.parsePath)
}

func (l *Limits) read(s *section) {
	read(s.get("request_size"), &l.RequestSize, parseSize)
	read(s.get("request_size_before_auth"), &l.RequestSizeBeforeAuth, parseSize)
	read(s.get("arguments"), &l.Arguments, intFrom(1))
	read(s.get("inline_length"), &l.InlineLength, parseSize)
	read(s.get("reply_nesting"), &l.ReplyNesting, intFrom(1))
	read(s.get("clients"), &l.Clients, intFrom(1))
	read(s.get("client_buffer"), &l.ClientBuffer, parseSize)
	read(s.get("total_buffer"), &l.TotalBuffer, parseSize)
}
