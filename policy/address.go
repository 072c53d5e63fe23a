package policy

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

var hostSyntax = regexp.MustCompile(`^[\w.:%-]*$`)

func isHostPort(s string) bool {
	host, port, err := net.SplitHostPort(s)
	return err == nil && hostSyntax.MatchString(host) && isPort(port)
}

func isPort(s string) bool {
	_, err := strconv.ParseUint(s, 10, 16)
	return err == nil
}

func (r *reader) parseListen(s string) (string, error) {
	s = strings.TrimSpace(s)
	if path, ok := strings.CutPrefix(s, "unix:"); ok && path != "" {
		return "unix:" + filepath.Clean(r.resolve(strings.TrimPrefix(path, "//"))), nil
	}
	if !isHostPort(s) {
		return "", errors.New("is not an address: write host:port, such as 127.0.0.1:6380, or unix:/path")
	}
	return s, nil
}

func parseAdmin(s string) (string, error) {
	if on, err := parseBool(s); err == nil && !on {
		return "", nil
	}
	if s = strings.TrimSpace(s); !isHostPort(s) {
		return "", errors.New("is not an address: write host:port, such as 127.0.0.1:9380, or off")
	}
	return s, nil
}

// parseURL parses a URL without returning net/url's errors, which quote the URL and so its password. It also refuses a URL in
// which an unescaped /, ? or # has cut the password short, since a driver would print the pieces as a host and a database.
func parseURL(s string) (*url.URL, error) {
	u, err := url.Parse(s)
	if err != nil || cutPassword.MatchString(s) || u.Port() != "" && !isPort(u.Port()) {
		return nil, errors.New("is not a valid URL: check the host and port, and percent-encode signs in the password or pass it as ${NAME}")
	}
	return u, nil
}

// cutPassword finds a #, or an @ after the host that is not in a parameter's value.
var cutPassword = regexp.MustCompile(`#|^\w+://[^/?]+(/[^?]*|(/[^?]*)?\?(.*&)?[^=&]*)@`)

// redisAddress is what a Redis URL says.
type redisAddress struct {
	url    string
	listen string // the address, in the form of the setting listen
	db     int
	tls    bool

	skipVerify, hasPassword bool
	userAlone               bool // the text before the @ has no colon
}

func parseRedisURL(s string) (redisAddress, error) {
	s = strings.TrimSpace(s)
	const shape = "write redis://[user:password@]host:port[/db], rediss://... or unix:///path[?db=N]"
	if !strings.Contains(s, ":/") {
		return redisAddress{}, errors.New("is not a Redis URL: " + shape)
	}
	u, err := parseURL(s)
	if err != nil {
		return redisAddress{}, err
	}
	options, err := redis.ParseURL(s)
	if err != nil || options.DB < 0 || u.Scheme == "unix" && u.Host != "" {
		return redisAddress{}, errors.New("has a wrong scheme, path, database or option: " + shape)
	}
	for _, option := range slices.Sorted(maps.Keys(u.Query())) {
		if option != "db" && option != "skip_verify" {
			// go-redis has accepted the option, so its name is not part of a password and may be printed.
			return redisAddress{}, fmt.Errorf("has the option %s, which only a client library takes: remove it", option)
		}
	}
	password, hasPassword := u.User.Password()
	address := redisAddress{
		url: s, listen: options.Addr, db: options.DB, tls: options.TLSConfig != nil,
		skipVerify:  options.TLSConfig != nil && options.TLSConfig.InsecureSkipVerify,
		hasPassword: password != "", userAlone: u.User.Username() != "" && !hasPassword,
	}
	if u.Scheme == "unix" {
		address.listen = "unix:" + options.Addr
	}
	return address, nil
}
