package wire

import (
	"os"
	"runtime"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Vigil keeps the process polling its sockets for a moment when it would
// otherwise sleep. Waking an idle core takes longer than relaying a command.
type Vigil struct {
	bell    *os.File // an eventfd: while it is rung, Go's poller does not block
	raw     syscall.RawConn
	started time.Time
	until   atomic.Int64 // since started
	done    chan struct{}
}

// NewVigil starts a Vigil, which costs nothing until Keep.
func NewVigil() (*Vigil, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	v := &Vigil{bell: os.NewFile(uintptr(fd), "eventfd"), started: time.Now(), done: make(chan struct{})}
	if v.raw, err = v.bell.SyscallConn(); err != nil {
		return nil, err
	}
	go func() {
		defer close(v.done)
		_ = v.raw.Read(func(fd uintptr) bool {
			if int64(time.Since(v.started)) < v.until.Load() {
				ring(fd)
			}
			return false
		})
	}()
	return v, nil
}

// Keep polls for d from now, if the peers have another core and the process has one scheduler
// thread. With more, one of them sleeps in the poller, and each ring would only wake it.
func (v *Vigil) Keep(d time.Duration) {
	if runtime.NumCPU() > 1 && runtime.GOMAXPROCS(0) == 1 {
		v.until.Store(int64(time.Since(v.started) + d))
		_ = v.raw.Control(ring)
	}
}

// Close ends the Vigil.
func (v *Vigil) Close() {
	_ = v.bell.Close()
	<-v.done
}

// ring makes an event whether or not the last was read.
func ring(fd uintptr) {
	one := uint64(1)
	_, _, _ = syscall.RawSyscall(syscall.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), unsafe.Sizeof(one))
}
