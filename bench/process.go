package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

var errExited = errors.New("the process has exited")

// missingProgram is an error that skips a workload instead of failing it.
type missingProgram struct{ name, debianPackage string }

func (m missingProgram) Error() string {
	return fmt.Sprintf("%s is missing; install it with `apt-get install %s`", m.name, m.debianPackage)
}

func find(name, debianPackage string) (string, error) {
	path, err := testenv.Find(name)
	if err != nil {
		return "", missingProgram{name, debianPackage}
	}
	return path, nil
}

func command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.SysProcAttr = childAttributes()
	return cmd
}

// output runs cmd to its end.
func output(cmd *exec.Cmd) (string, error) {
	text, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, lastLines(string(text)))
	}
	return string(text), nil
}

func lastLines(text string) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(len(lines)-10, 0):], "\n")
}

// process is a program that runs until its scope closes.
type process struct {
	cmd    *exec.Cmd
	log    string
	exited chan struct{}
}

func (s *scope) start(program string, args ...string) (*process, error) {
	log, err := os.CreateTemp(s.dir, "*.log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &process{cmd: command(s.ctx, program, args...), log: log.Name(), exited: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = log, log
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = p.cmd.Wait() // The error only says that it was killed.
		close(p.exited)
	}()
	s.onClose(p.kill)
	s.processes = append(s.processes, p)
	return p, nil
}

// startServer starts a program and waits until it listens on addr.
func (s *scope) startServer(addr, program string, args ...string) (*process, error) {
	p, err := s.start(program, args...)
	if err != nil {
		return nil, err
	}
	return p, s.await(filepath.Base(program)+" to listen", func() error {
		if !p.running() {
			return errExited
		}
		socket, err := net.Dial("tcp", addr)
		if err != nil {
			return err
		}
		return socket.Close()
	})
}

func (p *process) pid() int { return p.cmd.Process.Pid }

func (p *process) running() bool { return !wake.Happened(p.exited) }

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // fails only if it has exited
	<-p.exited
}

// complaints returns the end of the log, to go with a failure.
func (p *process) complaints() error {
	log, err := os.ReadFile(p.log)
	if err != nil || len(log) == 0 {
		return err
	}
	return fmt.Errorf("%s logged:\n%s", filepath.Base(p.cmd.Path), lastLines(string(log)))
}

// memory returns the bytes that a process has resident, and the most that it has had.
func memory(pid int) (resident, peak float64, err error) {
	proc, err := procfs.NewProc(pid)
	if err != nil {
		return 0, 0, err
	}
	status, err := proc.NewStatus()
	return float64(status.VmRSS), float64(status.VmHWM), err
}
