package upstream

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"syscall"

	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Reload reads the files that new connections to Redis and Sentinel use.
func (r *Redis) Reload(settings policy.Redis) error {
	files := settings.TLS
	certificates, authority, err := wire.ReadTLSFiles(files.Cert, files.Key, files.CA)
	if err != nil {
		return fmt.Errorf("redis.tls: %w", err)
	}
	r.tls.Store(&tls.Config{Certificates: certificates, RootCAs: authority, ClientSessionCache: tls.NewLRUClientSessionCache(0)})
	return nil
}

// dial connects to a node. wrap, if not nil, gets the socket before TLS does.
func (r *Redis) dial(ctx context.Context, node string, wrap func(socket) net.Conn) (conn net.Conn, err error) {
	network, addrs := "tcp", []string{node}
	switch {
	case node != "":
	case r.cluster != nil:
		addrs = r.cluster.anyNodes()
	case r.sentinels != nil:
		if addrs[0], err = r.sentinels.address(ctx); err != nil {
			return nil, err
		}
	default:
		network, addrs[0] = r.options.Network, r.options.Addr
	}
	for _, addr := range addrs {
		if conn, err = r.connect(ctx, network, addr, r.options.TLSConfig != nil, wrap); err == nil {
			break
		}
	}
	return conn, err
}

type socket interface {
	net.Conn
	syscall.Conn
}

func (r *Redis) connect(ctx context.Context, network, addr string, secure bool, wrap func(socket) net.Conn) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, r.timeout)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	if wrap != nil {
		conn = wrap(conn.(socket))
	}
	if !secure {
		return conn, nil
	}
	config := r.tls.Load().Clone()
	config.ServerName, _, _ = net.SplitHostPort(addr)
	encrypted := tls.Client(conn, config)
	if err := encrypted.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return encrypted, nil
}
