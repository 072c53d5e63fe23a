package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/mattn/go-isatty"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
)

const (
	progressPause = 200 * time.Millisecond
	eraseLine     = "\r\x1b[K"
)

// tally counts a command's results. On a terminal it keeps the counts on the last line of standard error.
type tally struct {
	out      io.Writer
	outcomes []maintain.Outcome
	began    time.Time

	mu       sync.Mutex
	counts   map[maintain.Outcome]int
	progress *time.Timer // nil with no terminal, and after finish
}

func newTally(out io.Writer, outcomes ...maintain.Outcome) *tally {
	t := &tally{out: out, outcomes: outcomes, began: time.Now(), counts: map[maintain.Outcome]int{}}
	if isatty.IsTerminal(os.Stderr.Fd()) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.progress = time.AfterFunc(0, t.showProgress)
	}
	return t
}

func (t *tally) showProgress() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.progress != nil {
		fmt.Fprintf(os.Stderr, "%s%v: %s", eraseLine, time.Since(t.began).Round(time.Second), t.summary())
		t.progress.Reset(progressPause)
	}
}

// add counts a result, and prints lines about it. The caller must have escaped any control characters in lines.
func (t *tally) add(result maintain.Result, lines ...string) {
	if result.Err != nil {
		lines = append(lines, fmt.Sprintf("failed    %s: %s", maintain.Printable(result.Key), maintain.Printable(result.Err.Error())))
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counts[result.Outcome]++
	for _, line := range lines {
		if t.progress != nil {
			fmt.Fprint(os.Stderr, eraseLine)
		}
		fmt.Fprintln(t.out, line)
	}
}

func (t *tally) summary() string {
	var parts []string
	for _, outcome := range t.outcomes {
		parts = append(parts, fmt.Sprint(t.counts[outcome], " ", outcome))
	}
	return strings.Join(parts, ", ")
}

// finish prints the counts after a heading, and returns the command's error: err, or else an error if any key had a bad outcome.
func (t *tally) finish(ctx context.Context, err error, heading string, bad ...maintain.Outcome) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.progress != nil {
		t.progress = nil
		fmt.Fprint(os.Stderr, eraseLine)
	}
	fmt.Fprintf(os.Stderr, "%s: %s\n", heading, t.summary())
	if ctx.Err() != nil {
		return errors.New("interrupted: the other keys were left as they are")
	}
	for _, outcome := range bad {
		if err == nil && t.counts[outcome] > 0 {
			err = fmt.Errorf("not every key is in order: %d %s", t.counts[outcome], outcome)
		}
	}
	return err
}
