package wire

import (
	"net"
	"time"
)

// probing is the keep-alive setting under which TCP gives up on a host that has answered no probe for five seconds.
var probing = net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 4}

// Probe makes TCP check every second that the peer's host is alive, or with false restores the usual keep-alive. The host's
// kernel answers the probes, so a peer that is only busy passes them.
func (c *Conn) Probe(on bool) {
	if tcp, ok := transport(c.Conn).(*net.TCPConn); ok && on {
		_ = tcp.SetKeepAliveConfig(probing)
	} else if ok {
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true})
	}
}

// GiveUpAfter makes conn fail once the peer has taken no data, or its host has answered no probe, for about d.
func GiveUpAfter(conn net.Conn, d time.Duration) {
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetKeepAliveConfig(probing)
		setUserTimeout(tcp, d)
	}
}
