package testenv

import "golang.org/x/sys/unix"

// Vanish makes the server's host seem dead to the open connections: their packets are dropped, and nothing is acknowledged.
func (l *Link) Vanish() {
	l.t.Helper()
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	l.mu.Lock()
	defer l.mu.Unlock()
	for c := range l.conns {
		c.holds[replies]++
		raw, err := c.from[requests].SyscallConn()
		must(l.t, err)
		must(l.t, raw.Control(func(fd uintptr) {
			err = unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll)
		}))
		must(l.t, err)
	}
}
