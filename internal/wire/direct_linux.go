package wire

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// direct reads and writes a non-blocking socket with raw system calls. They cannot block, so Go's scheduler need not be told of
// them. It uses recvfrom and sendto, which skip the kernel's file layer that read and write go through.
type direct struct {
	raw syscall.RawConn

	// These belong to the one goroutine that is writing. They are fields so that a write allocates nothing.
	writeFn func(fd uintptr) bool
	vectors []syscall.Iovec
	written int
}

func newDirect(raw syscall.RawConn) *direct {
	d := &direct{raw: raw}
	d.writeFn = d.write
	return d
}

// readLoop runs inside one RawConn.Read. A short read means that the socket is empty, so the loop waits for readiness at once
// and saves the read that would return EAGAIN. That read would also have found a FIN that came together with the data, which is
// why the Watcher is needed.
func (d *direct) readLoop(c *Conn, consume Consumer) error {
	var failure error
	err := d.raw.Read(func(fd uintptr) bool {
		for failure == nil {
			if c.aborted.Load() {
				failure = net.ErrClosed
				break
			}
			space := c.in.space()
			n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(&space[0])), uintptr(len(space)), 0, 0, 0)
			switch {
			case errno == syscall.EAGAIN:
				return false
			case errno == syscall.EINTR:
			case errno != 0:
				failure = os.NewSyscallError("read", errno)
			case n == 0:
				failure = io.EOF
			default:
				if failure = c.in.feed(int(n), consume); failure == nil && int(n) < len(space) {
					return false
				}
			}
		}
		return true
	})
	if failure != nil {
		return failure
	}
	return err
}

// tryWrite returns how many bytes the socket took without blocking. It ignores errors: the Outbox follows a short write with a
// blocking one, which reports them.
func (d *direct) tryWrite(batch []*chunk) int {
	d.vectors, d.written = d.vectors[:0], 0
	for _, c := range batch {
		vector := syscall.Iovec{Base: &c.data[c.start]}
		vector.SetLen(c.end - c.start)
		d.vectors = append(d.vectors, vector)
	}
	_ = d.raw.Write(d.writeFn)
	clear(d.vectors)
	return d.written
}

func (d *direct) write(fd uintptr) bool {
	var n uintptr
	var errno syscall.Errno
	if first := &d.vectors[0]; len(d.vectors) == 1 {
		n, _, errno = syscall.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(first.Base)), uintptr(first.Len), unix.MSG_NOSIGNAL, 0, 0)
	} else {
		n, _, errno = syscall.RawSyscall(syscall.SYS_WRITEV, fd, uintptr(unsafe.Pointer(first)), uintptr(len(d.vectors)))
	}
	if errno == 0 {
		d.written = int(n)
	}
	return true
}
