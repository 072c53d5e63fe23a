package upstream

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// These apply when redis.timeout is not set. defaultPatience is how long a live Redis may take to reply. defaultTimeout is how
// long a host may acknowledge nothing. It is below the 5 s after which an application's go-redis gives up, so that the
// application reads the proxy's error.
const (
	defaultPatience = time.Minute
	defaultTimeout  = 4 * time.Second
)

// dialer has what it takes to reach a server: the URL, credentials and timeouts.
type dialer struct {
	url         *redis.Options
	dialSocket  func(ctx context.Context, network, address string) (net.Conn, error)
	credentials atomic.Pointer[credentials]
	patience    time.Duration
	timeout     time.Duration
	probesHosts bool // redis.timeout is not set, so TCP probes must notice a dead host before patience runs out
}

// credentials are what new connections to Redis and Sentinel log in with. A reload replaces the value and never changes it.
type credentials struct {
	tls           *tls.Config
	own, sentinel Login
}

func newDialer(settings policy.Redis, dial func(context.Context, string, string) (net.Conn, error)) (d *dialer, err error) {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	d = &dialer{
		dialSocket: dial, probesHosts: settings.Timeout == 0,
		patience: cmp.Or(settings.Timeout, defaultPatience), timeout: cmp.Or(settings.Timeout, defaultTimeout),
	}
	if d.url, err = parseURL(settings.URL); err != nil {
		return nil, err
	}
	return d, d.reload(settings)
}

func parseURL(url string) (*redis.Options, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		// The library's message may quote the URL.
		return nil, fmt.Errorf("redis.url %s is not a Redis URL", policy.Redact(url))
	}
	return options, nil
}

func (d *dialer) reload(settings policy.Redis) error {
	url, err := parseURL(settings.URL)
	if err != nil {
		return err
	}
	files := settings.TLS
	certificates, authority, err := wire.ReadTLSFiles(files.Cert, files.Key, files.CA)
	if err != nil {
		return fmt.Errorf("redis.tls: %w", err)
	}
	next := &credentials{tls: &tls.Config{
		Certificates:       certificates,
		RootCAs:            authority,
		ServerName:         files.ServerName,
		InsecureSkipVerify: files.InsecureSkipVerify, //nolint:gosec // only where the configuration says so
		ClientSessionCache: tls.NewLRUClientSessionCache(0),
	}}
	if url.Password != "" || url.Username != "" || settings.PasswordFile != "" {
		next.own = Login{Given: true, User: cmp.Or(url.Username, "default"), Password: url.Password, passwordFile: settings.PasswordFile}
	}
	if _, err := next.own.password(); err != nil {
		return err
	}
	if s := settings.Sentinel; s != nil {
		next.sentinel = Login{User: s.Username, Password: s.Password}
	}
	d.credentials.Store(next)
	return nil
}

// Patience is how long Redis may take to reply.
func (d *dialer) Patience() time.Duration { return d.patience }

// Timeout is how long to wait for something that does not depend on Redis's other work, such as a dial.
func (d *dialer) Timeout() time.Duration { return d.timeout }

// OwnIdentity returns the identity of Redis.Own, with the credentials of redis.url. It is for running the proxy's own commands
// on a Conn, when they must not be sent twice or their replies must stay as bytes.
func (d *dialer) OwnIdentity(db, protocol int) Identity {
	return Identity{Login: d.credentials.Load().own, DB: db, Protocol: protocol}
}

// connect dials an address. wrap, if not nil, gets the socket before TLS does.
func (d *dialer) connect(ctx context.Context, network, address string, secure bool, wrap func(net.Conn) net.Conn) (net.Conn, error) {
	dialing, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	conn, err := d.dialSocket(dialing, network, address)
	if err != nil {
		return nil, err
	}
	if wrap != nil {
		conn = wrap(conn)
	}
	if !secure {
		return conn, nil
	}
	config := d.credentials.Load().tls.Clone()
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(address)
	}
	// The kernel accepts a connection at once, but a TLS handshake waits for Redis as a command does.
	ctx, cancel = context.WithTimeout(ctx, d.patience)
	defer cancel()
	encrypted := tls.Client(conn, config)
	if err := encrypted.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return encrypted, nil
}
