package wire

import (
	"crypto/tls"
	"net"
	"os"
	"sync"
	"syscall"
)

// Watcher notices peers that hang up, through an epoll instance of its own. A connection's reader cannot always notice: data
// and FIN may reach it as one event, and it may be waiting for something else, such as a blocked command.
type Watcher struct {
	epoll *os.File
	raw   syscall.RawConn
	done  chan struct{}

	mu      sync.Mutex
	lastID  int32
	watched map[int32]func()
}

// NewWatcher starts a Watcher.
func NewWatcher() (*Watcher, error) {
	fd, err := syscall.EpollCreate1(syscall.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	// Go's own poller handles a non-blocking file, so waiting on the epoll instance takes no thread.
	_ = syscall.SetNonblock(fd, true)
	w := &Watcher{epoll: os.NewFile(uintptr(fd), "epoll"), done: make(chan struct{}), watched: map[int32]func(){}}
	if w.raw, err = w.epoll.SyscallConn(); err != nil {
		return nil, err
	}
	go w.run()
	return w, nil
}

// Close stops the Watcher.
func (w *Watcher) Close() {
	_ = w.epoll.Close()
	<-w.done
}

// Wrap takes over conn. hungUp, if not nil, is called when the peer has
// closed its side, though perhaps before its last bytes are read.
func (w *Watcher) Wrap(conn net.Conn, hungUp func()) *Conn {
	c := &Conn{Conn: conn, unwatch: func() {}, hungUp: hungUp}
	_, encrypted := conn.(*tls.Conn)
	system, ok := plain(transport(conn))
	if !ok {
		return c
	}
	raw, err := system.SyscallConn()
	if err != nil {
		return c
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	for w.lastID++; w.watched[w.lastID] != nil; {
		w.lastID++
	}
	id := w.lastID
	if !w.add(raw, id) {
		return c
	}
	c.hungUp = nil
	if !encrypted {
		c.direct = newDirect(raw)
	}
	w.watched[id] = func() {
		if !encrypted {
			_ = c.SetReadDeadline(longAgo)
		}
		if hungUp != nil {
			hungUp()
		}
	}
	c.unwatch = func() { w.take(id) }
	return c
}

func (w *Watcher) add(socket syscall.RawConn, id int32) (added bool) {
	_ = w.raw.Control(func(epoll uintptr) {
		_ = socket.Control(func(fd uintptr) {
			event := syscall.EpollEvent{Events: syscall.EPOLLRDHUP | syscall.EPOLLONESHOT, Fd: id}
			added = syscall.EpollCtl(int(epoll), syscall.EPOLL_CTL_ADD, int(fd), &event) == nil
		})
	})
	return added
}

func (w *Watcher) take(id int32) func() {
	w.mu.Lock()
	defer w.mu.Unlock()
	notify := w.watched[id]
	delete(w.watched, id)
	return notify
}

func (w *Watcher) run() {
	defer close(w.done)
	events := make([]syscall.EpollEvent, 128)
	_ = w.raw.Read(func(fd uintptr) bool {
		for {
			n, err := syscall.EpollWait(int(fd), events, 0)
			if n <= 0 && err != syscall.EINTR {
				return false
			}
			for _, event := range events[:max(n, 0)] {
				if notify := w.take(event.Fd); notify != nil {
					notify()
				}
			}
		}
	})
}
