package wire

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// direct reads and writes a non-blocking socket with bare system calls. They
// cannot block, so the scheduler need not hear of them. recvfrom and sendto skip
// the kernel's file layer, which read and write go through.
type direct struct {
	raw syscall.RawConn

	// The one writer's state, kept here so that a write allocates nothing.
	writeFn func(fd uintptr) bool
	vectors []syscall.Iovec
	written int
}

func newDirect(raw syscall.RawConn) *direct {
	d := &direct{raw: raw}
	d.writeFn = d.write
	return d
}

// readLoop stays inside one RawConn.Read. A short read has emptied the socket,
// so it waits for the next event and saves the read that would say EAGAIN.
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

// tryWrite returns how many bytes the socket took. The blocking write that follows a short one reports any error.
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
