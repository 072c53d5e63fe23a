package main

import (
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// prepareSystem raises the limit on open files. Go does that for itself, but not for its children.
func prepareSystem() error {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	files.Cur = files.Max
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &files)
}

// childAttributes keep Ctrl-C from a child, and end the child with this process, however that ends.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

// cpuTime reads the clock that clock_getcpuclockid(3) would name. /proc counts only in steps of 10 ms.
func cpuTime(pid int) (time.Duration, error) {
	var used unix.Timespec
	err := unix.ClockGettime(int32(^pid<<3|2), &used)
	return time.Duration(used.Nano()), err
}
