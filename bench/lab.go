package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const (
	// patience bounds each wait for a server, so that a hang becomes a failure.
	patience = time.Minute
	// workloadLimit bounds a workload that is not made longer by a flag.
	workloadLimit = 6 * time.Minute
	quickRunTime  = 50 * time.Millisecond
)

// lab is the scope of the whole run or of one workload. What is started in it ends with it.
type lab struct {
	*options
	*report
	ctx  context.Context
	dir  string // for binaries, configurations and logs
	name string // of the workload

	undo      []func()
	processes []*process
}

// prepare builds the proxy and prints what it runs on.
func (l *lab) prepare() (err error) {
	if err := prepareSystem(); err != nil {
		return err
	}
	if l.dir, err = os.MkdirTemp("", "cacheproxy-bench-"); err != nil {
		return err
	}
	l.onClose(func() { _ = os.RemoveAll(l.dir) })
	l.RunTime = sized(l, l.RunTime, quickRunTime)
	if l.Binary == "" {
		l.progress("building cacheproxy")
		l.Binary = filepath.Join(l.dir, "cacheproxy")
		build := command(l.ctx, "go", "build", "-o", l.Binary, "github.com/cacheproxy/cacheproxy/cmd/cacheproxy")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if _, err := output(build); err != nil {
			return err
		}
	}
	return l.describeMachine()
}

func (l *lab) onClose(undo func()) { l.undo = append(l.undo, undo) }

func (l *lab) close() {
	for _, undo := range slices.Backward(l.undo) {
		undo()
	}
}

// workload runs measure in a lab of its own, so that it inherits no other's data or memory.
// A failure is reported, and the run goes on.
func (l *lab) workload(name string, measure func(*lab) error) {
	if l.ctx.Err() != nil || l.Only != nil && !l.Only.MatchString(name) {
		return
	}
	l.beginWorkload(name)
	// Ten sides are more than any comparison has.
	ctx, cancel := context.WithTimeout(l.ctx, max(workloadLimit, 10*l.RunTime*time.Duration(l.rounds(manyRounds))))
	defer cancel()
	inner := &lab{options: l.options, report: l.report, ctx: ctx, dir: l.dir, name: name}
	defer inner.close()
	if err := measure(inner); err != nil && l.ctx.Err() == nil {
		var missing missingProgram
		if errors.As(err, &missing) {
			l.skip(name, missing)
			return
		}
		err = errors.Join(err, ctx.Err())
		for _, p := range inner.processes {
			err = errors.Join(err, p.complaints())
		}
		l.fail(name, err)
	}
}

// sized chooses between a full size and that of --quick.
func sized[T int | time.Duration](l *lab, full, quick T) T {
	if l.Quick {
		return quick
	}
	return full
}

func (l *lab) rounds(usual int) int { return cmp.Or(l.Rounds, sized(l, usual, 1)) }

// writeFile returns the path of a new file whose name ends in suffix.
func (l *lab) writeFile(suffix, content string) (string, error) {
	file, err := os.CreateTemp(l.dir, "*"+suffix)
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(content)
	return file.Name(), errors.Join(err, file.Close())
}

func (l *lab) reservePort() (*testenv.Port, error) {
	port, err := testenv.ReservePort()
	if err == nil {
		l.onClose(func() { _ = port.Close() })
	}
	return port, err
}

// sleep ends early when the lab does.
func (l *lab) sleep(d time.Duration) { sleep(l.ctx, d) }

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

// await tries until try succeeds, and gives its last error if it never does.
func (l *lab) await(what string, try func() error) error {
	for deadline := time.Now().Add(patience); ; l.sleep(5 * time.Millisecond) {
		err := try()
		if err == nil {
			return nil
		}
		if l.ctx.Err() != nil || errors.Is(err, errExited) || time.Now().After(deadline) {
			return fmt.Errorf("waiting for %s: %w", what, err)
		}
	}
}
