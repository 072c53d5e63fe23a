package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"
)

const (
	// patience bounds each wait for a server, so that a hang becomes a failure.
	patience = time.Minute
	// workloadLimit bounds a workload, unless the flags make it longer.
	workloadLimit = 6 * time.Minute
	quickRunTime  = 50 * time.Millisecond

	proxyPackage = "github.com/cacheproxy/cacheproxy/cmd/cacheproxy"
)

// lab is the whole run or one workload: its options, its report, and what it has started.
type lab struct {
	*options
	*report
	scope
	name string // of the workload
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
	l.Rounds, l.RunTime = sized(l, l.Rounds, 1), sized(l, l.RunTime, quickRunTime)
	if l.Binary == "" {
		l.progress("building cacheproxy")
		l.Binary = filepath.Join(l.dir, "cacheproxy")
		build := command(l.ctx, "go", "build", "-o", l.Binary, proxyPackage)
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if _, err := output(build); err != nil {
			return err
		}
	}
	return describeMachine(l)
}

// workload runs measure in a lab of its own, so that it inherits no other's data or memory.
// A failure is reported, and the run goes on.
func (l *lab) workload(name string, measure func(*lab) error) {
	if l.ctx.Err() != nil || l.Only != nil && !l.Only.MatchString(name) {
		return
	}
	l.beginWorkload(name)
	// No comparison has more than ten sides, so a long --run-time or many --rounds still fit.
	ctx, cancel := context.WithTimeout(l.ctx, max(workloadLimit, 10*l.RunTime*time.Duration(l.Rounds)))
	defer cancel()
	inner := l.child(ctx)
	inner.name = name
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

// child returns a lab that has started nothing yet.
func (l *lab) child(ctx context.Context) *lab {
	return &lab{options: l.options, report: l.report, scope: scope{ctx: ctx, dir: l.dir}}
}

// sized chooses between a full size and that of --quick.
func sized[T int | time.Duration](l *lab, full, quick T) T {
	if l.Quick {
		return quick
	}
	return full
}
