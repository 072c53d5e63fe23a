package policy

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// sourceAddress is what a source's URL says.
type sourceAddress struct {
	url    string
	driver Driver
}

// schemes holds the names that frameworks give to the databases. SQLAlchemy adds a library's name after a plus sign.
var schemes = map[string]Driver{
	"postgres": Postgres, "postgresql": Postgres, "postgis": Postgres,
	"mysql": MySQL, "mariadb": MySQL, "mysql2": MySQL, "trilogy": MySQL,
	"sqlite": SQLite, "sqlite3": SQLite, "file": SQLite,
}

func (r *reader) parseSourceURL(s string) (sourceAddress, error) {
	s = strings.TrimSpace(s)
	if kind, url := translateAddress(s); url != "" {
		return sourceAddress{}, fmt.Errorf("is %s: write %s", kind, url)
	}
	scheme, rest, _ := strings.Cut(s, ":")
	scheme, library, _ := strings.Cut(strings.ToLower(scheme), "+")
	driver := schemes[scheme]
	if driver == SQLite {
		if library != "" {
			rest = strings.TrimPrefix(rest, "///") // to SQLAlchemy, only a fourth slash makes a path absolute
		}
		return r.parseSQLite(rest)
	}
	if driver == 0 || !strings.HasPrefix(rest, "//") {
		return sourceAddress{}, errors.New("is not a database URL: write postgres://user:password@host/db, mysql://user:password@host/db or sqlite:path")
	}
	if scheme != "postgresql" {
		scheme = driver.String()
	}
	_, err := parseURL(scheme + ":" + rest)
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

var (
	jdbcServer = regexp.MustCompile(`^jdbc:(postgresql|mysql|mariadb)://(?:([\w.-]*)(?::.*)?@)?([\w.-]+(?::\d+)?)/([\w-]*)`)
	jdbcSQLite = regexp.MustCompile(`^jdbc:(sqlite:[^?]+)`)
	goDSN      = regexp.MustCompile(`^(?:\w+://)?(?:([\w.-]*)(?::.*)?@)?(tcp|unix)\(([^()]*)\)/([\w-]*)`)
	keywordDSN = regexp.MustCompile(`^(\w+=\S* +)*(host|dbname)=`)
)

// translateAddress recognizes database addresses that are not URLs, for a helpful error. It returns their kind, and the URL for
// the same database with the password left out.
func translateAddress(s string) (kind, url string) {
	option := func(name string) string {
		if m := regexp.MustCompile(`(?:^|[?& ])` + name + `=([\w.-]+)`).FindStringSubmatch(s); m != nil {
			return m[1]
		}
		return ""
	}
	spell := func(driver Driver, user, host, database string) string {
		return fmt.Sprintf("%v://%s:PASSWORD@%s/%s", driver, cmp.Or(user, "USER"), cmp.Or(host, "HOST"), database)
	}
	if m := jdbcServer.FindStringSubmatch(s); m != nil {
		scheme, user, host, database := m[1], m[2], m[3], m[4]
		return "a JDBC URL", spell(schemes[scheme], cmp.Or(user, option("user")), host, database)
	}
	if m := jdbcSQLite.FindStringSubmatch(s); m != nil {
		return "a JDBC URL", m[1]
	}
	if m := goDSN.FindStringSubmatch(s); m != nil {
		user, network, address, database := m[1], m[2], m[3], m[4]
		if network == "unix" {
			return "a Go DSN", spell(MySQL, user, "localhost", database+"?socket="+address)
		}
		return "a Go DSN", spell(MySQL, user, address, database)
	}
	if keywordDSN.MatchString(s) {
		return "a list of keywords", spell(Postgres, option("user"), strings.TrimSuffix(option("host")+":"+option("port"), ":"), option("dbname"))
	}
	return "", ""
}
