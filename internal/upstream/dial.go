package upstream

import (
	"context"
	"crypto/tls"
	"net"
	"syscall"
)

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
	// The kernel accepts a connection at once, but a TLS handshake waits for Redis as a command does.
	ctx, cancel := context.WithTimeout(ctx, r.patience)
	defer cancel()
	conn, err := (&net.Dialer{Timeout: r.timeout}).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	if wrap != nil {
		conn = wrap(conn.(socket))
	}
	if !secure {
		return conn, nil
	}
	config := r.credentials.Load().tls.Clone()
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(addr)
	}
	encrypted := tls.Client(conn, config)
	if err := encrypted.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return encrypted, nil
}
