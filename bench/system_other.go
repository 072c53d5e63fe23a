//go:build !linux

package main

import (
	"errors"
	"syscall"
	"time"
)

var errNotLinux = errors.New("the benchmark needs Linux, to read other processes' CPU time and memory")

func prepareSystem() error                  { return errNotLinux }
func childAttributes() *syscall.SysProcAttr { return nil }
func cpuTime(int) (time.Duration, error)    { return 0, errNotLinux }
