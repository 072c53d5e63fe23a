// Package policy reads the configuration file and says which rule a key falls
// under and how long its entry lives. It does no I/O beyond reading that file.
package policy

import (
	"math"
	"time"
)

// Config is a checked configuration. Get one from [Default], [ReadFile] or
// [Parse]. Its methods are safe for concurrent use.
type Config struct {
	Listen        string // host:port or unix:/path
	Admin         string // host:port; empty when turned off
	TLS           *TLS   // towards clients; nil for plain connections
	ProtectedMode bool
	Redis         Redis
	Limits        Limits
	LocalMemory   int // bytes, for the local copies of all rules together
	Sources       map[string]*Source
	// Rules are in file order. They are indexed as the file is read, so Match
	// does not see rules that are added or removed afterwards.
	Rules []*Rule

	index trie
}

// TLS names the PEM files for serving clients over TLS.
type TLS struct {
	Cert, Key string
	ClientCA  string // empty: clients bring no certificate
}

// Redis is the server behind the proxy.
type Redis struct {
	URL     string // may hold a password: show it only through Redact
	DB      int    // the database that URL names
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

// RedisTLS names the PEM files for a rediss:// URL, and for Sentinels behind TLS.
type RedisTLS struct {
	CA        string // empty: the system's roots
	Cert, Key string // empty: no client certificate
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

// defaultTimeout is below the 5 s after which go-redis gives up, so that the client reads the proxy's error.
const defaultTimeout = 4 * time.Second

// Default returns the configuration of an empty file: a relay with no rules.
func Default() *Config {
	return &Config{
		Listen:        "127.0.0.1:6380",
		Admin:         "127.0.0.1:9380",
		ProtectedMode: true,
		Redis:         Redis{URL: "redis://127.0.0.1:6379", Timeout: defaultTimeout},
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
