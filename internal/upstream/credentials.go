package upstream

import (
	"cmp"
	"crypto/tls"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// credentials are what new connections to Redis and Sentinel log in with. They never change.
type credentials struct {
	tls           *tls.Config
	own, sentinel Login
}

// Reload takes up the passwords and TLS files of settings. After an error nothing has changed.
func (r *Redis) Reload(settings policy.Redis) error {
	options, err := parseURL(settings.URL)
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
	if options.Password != "" || options.Username != "" || settings.PasswordFile != "" {
		next.own = Login{Given: true, User: cmp.Or(options.Username, "default"), Password: options.Password, passwordFile: settings.PasswordFile}
	}
	if _, err := next.own.password(); err != nil {
		return err
	}
	if s := settings.Sentinel; s != nil {
		next.sentinel = Login{User: s.Username, Password: s.Password}
	}
	if old := r.credentials.Swap(next); old != nil && old.own.User != next.own.User {
		r.ownSockets.closeAll() // They have the rights of the former user.
		r.noDryRun.Store(false)
	}
	return nil
}

func parseURL(url string) (*redis.Options, error) {
	options, err := redis.ParseURL(url)
	if err != nil {
		// The library's message may quote the URL.
		return nil, fmt.Errorf("redis.url %s is not a Redis URL", policy.Redact(url))
	}
	return options, nil
}
