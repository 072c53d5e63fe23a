package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// scope owns processes, ports, files and connections, and ends them together. It knows no option and reports nothing.
type scope struct {
	ctx context.Context
	dir string // for binaries, configurations and logs

	undo      []func()
	processes []*process
}

func (s *scope) onClose(undo func()) { s.undo = append(s.undo, undo) }

func (s *scope) close() {
	for _, undo := range slices.Backward(s.undo) {
		undo()
	}
}

// writeFile returns the path of a new file whose name ends in suffix.
func (s *scope) writeFile(suffix, content string) (string, error) {
	file, err := os.CreateTemp(s.dir, "*"+suffix)
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(content)
	return file.Name(), errors.Join(err, file.Close())
}

func (s *scope) reservePort() (*testenv.Port, error) {
	port, err := testenv.ReservePort()
	if err == nil {
		s.onClose(func() { _ = port.Close() })
	}
	return port, err
}

// sleep ends early when the scope does.
func (s *scope) sleep(d time.Duration) { wake.Sleep(s.ctx, d) }

// await tries until try succeeds, and gives its last error if it never does.
func (s *scope) await(what string, try func() error) error {
	for deadline := time.Now().Add(patience); ; s.sleep(5 * time.Millisecond) {
		err := try()
		if err == nil {
			return nil
		}
		if s.ctx.Err() != nil || errors.Is(err, errExited) || time.Now().After(deadline) {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
	}
}
