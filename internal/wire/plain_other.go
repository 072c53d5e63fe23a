//go:build !linux

package wire

import (
	"errors"
	"net"
	"time"
)

// Watcher has nothing to watch here: every Conn uses net.Conn's own methods.
type Watcher struct{}

// NewWatcher returns a Watcher.
func NewWatcher() (*Watcher, error) { return &Watcher{}, nil }

// Close does nothing.
func (*Watcher) Close() {}

// Wrap takes over conn. hungUp, if not nil, is called when the peer has closed its side.
func (*Watcher) Wrap(conn net.Conn, hungUp func()) *Conn {
	return &Conn{Conn: conn, unwatch: func() {}, hungUp: hungUp}
}

// Unreachable cannot tell on this platform.
func (*Conn) Unreachable(time.Duration) bool { return false }

func setUserTimeout(*net.TCPConn, time.Duration) {}

// direct is never set on this platform.
type direct struct{}

func (*direct) readLoop(*Conn, Consumer) error { return errors.ErrUnsupported }
func (*direct) tryWrite([]*chunk) int          { return 0 }

// Regions are on Go's heap here.
func mapMemory(int) ([]byte, error)           { return nil, errors.ErrUnsupported }
func remapMemory([]byte, int) ([]byte, error) { return nil, errors.ErrUnsupported }
func unmapMemory([]byte)                      {}
