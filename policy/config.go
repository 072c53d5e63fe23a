// Package policy reads the configuration file, and says which rule a key falls under and how long its entry lives. It does no
// I/O beyond reading that file and the environment.
package policy

import (
	"math"
	"slices"
	"time"
)

// Config is a checked configuration. Get one from [Default], [ReadFile] or
// [Parse]. Its methods are safe for concurrent use.
type Config struct {
	Listen        string // host:port or unix:/path
	Admin         string // host:port; empty when turned off
	TLS           *TLS   // towards clients; nil for plain connections
	ProtectedMode bool
	DrainDelay    time.Duration // how long the proxy serves on after it is told to stop
	Redis         Redis
	Limits        Limits
	LocalMemory   int // bytes, for the local copies of all rules together
	Sources       map[string]*Source
	// Rules are in file order. A program may change them before it gives the Config to a proxy. Match sees such changes only in
	// the copy that [Config.Indexed] returns.
	Rules []*Rule

	index      trie
	groups     groupLinks
	unexpanded map[string]string // see reader.unexpanded
}

// TLS names the PEM files for serving clients over TLS.
type TLS struct {
	Cert, Key string
	ClientCA  string // empty: clients bring no certificate
}

// Redis is the server behind the proxy.
type Redis struct {
	URL string // may hold a password: show it only through Redact
	DB  int    // the database that URL names
	// PasswordFile holds the password of URL's user. It is read for each new connection.
	PasswordFile string
	// Timeout is how long Redis may stay silent. With 0 that is a minute, and a dead host is noticed in seconds.
	Timeout time.Duration
	TLS     RedisTLS
	// With one of these, URL gives only the credentials, TLS and database of the data nodes.
	Sentinel *Sentinel
	Cluster  *Cluster
}

// Sentinel says whom to ask for the primary's address.
type Sentinel struct {
	Master             string
	Addrs              []string // host:port; at least one
	Username, Password string   // for the Sentinels themselves
	TLS                bool     // with the files of Redis.TLS
}

// Cluster says where to learn a Redis Cluster's layout.
type Cluster struct {
	Addrs []string // host:port; at least one
}

// RedisTLS has the settings for a rediss:// URL, and for Sentinels behind TLS.
type RedisTLS struct {
	CA                 string // empty: the system's roots
	Cert, Key          string // empty: no client certificate
	ServerName         string // empty: each node's certificate must name the host that is dialed
	InsecureSkipVerify bool
}

// Limits bound what clients and Redis can make the proxy hold. Sizes are in
// bytes, and every limit is positive.
type Limits struct {
	RequestSize           int
	RequestSizeBeforeAuth int
	Arguments             int
	InlineLength          int
	ReplyNesting          int
	Clients               int
	ClientBuffer          int
	TotalBuffer           int
}

// defaultTimeout is a source's timeout. It is below the 5 s after which an application's go-redis gives up, so that the
// application reads the proxy's error.
const defaultTimeout = 4 * time.Second

// Default returns the configuration of an empty file: a relay with no rules.
func Default() *Config {
	return &Config{
		Listen:        "127.0.0.1:6380",
		Admin:         "127.0.0.1:9380",
		ProtectedMode: true,
		Redis:         Redis{URL: "redis://127.0.0.1:6379"},
		LocalMemory:   256 << 20,
		Limits: Limits{
			RequestSize:           1 << 30,
			RequestSizeBeforeAuth: 16 << 10,
			Arguments:             math.MaxInt32,
			InlineLength:          64 << 10,
			ReplyNesting:          10000,
			Clients:               65000,
			ClientBuffer:          1 << 30,
			TotalBuffer:           min(2<<30, math.MaxInt),
		},
		Sources: map[string]*Source{},
	}
}

// Invalidates reports whether invalidate_on or also_invalidate can reach keys of a rule.
func (c *Config) Invalidates(rule *Rule) bool {
	return len(rule.InvalidateOn) > 0 || slices.ContainsFunc(c.Rules, func(other *Rule) bool { return slices.Contains(other.reaches, rule) })
}
