package wire

import (
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// Unreachable reports whether TCP has been retransmitting for d with no acknowledgment. Probe does not cover that case, since
// TCP sends no keep-alive probes while data is unacknowledged. Unlike TCP_USER_TIMEOUT, this check spares a peer that is alive
// but too busy to read.
func (c *Conn) Unreachable(d time.Duration) (unreachable bool) {
	if tcp, ok := transport(c.Conn).(*net.TCPConn); ok {
		control(tcp, func(fd int) {
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			unreachable = err == nil && max(info.Retransmits, info.Probes) >= 2 && time.Duration(info.Last_ack_recv)*time.Millisecond >= d
		})
	}
	return unreachable
}

func setUserTimeout(tcp *net.TCPConn, d time.Duration) {
	control(tcp, func(fd int) {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(d.Milliseconds()))
	})
}

func control(tcp *net.TCPConn, use func(fd int)) {
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
