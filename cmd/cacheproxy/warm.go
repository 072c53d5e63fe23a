package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/maintain"
	"github.com/cacheproxy/cacheproxy/policy"
)

type warmCommand struct {
	keysFlags
	Rate keyRate `default:"500" placeholder:"N" help:"Keys a second, at most. By default 500."`
}

func (*warmCommand) Help() string {
	return `It takes keys as "purge --dry-run" prints them, and leaves those that are already cached. It uses a quarter of each source's max_concurrent.

It exits with 1 if a key could not be loaded or stored.` + keysHelp
}

func (c *warmCommand) Run(ctx context.Context, out io.Writer) error {
	return c.with(func(_ *policy.Config, keys maintain.Keys, db int) error {
		lines, readErr := make(chan string), make(chan error, 1)
		// A read of standard input cannot be interrupted, so after an interrupt nothing waits for this goroutine.
		go func() {
			defer close(lines)
			readErr <- readKeys(os.Stdin, lines)
		}()
		t := newTally(out, maintain.Loaded, maintain.AlreadyCached, maintain.NoRow, maintain.Failed, maintain.Written)
		err := keys.Warm(ctx, db, lines, int(c.Rate), func(r maintain.Result) { t.add(r) })
		if err == nil {
			err = <-readErr
		}
		return t.finish(ctx, err, "warmed", maintain.Failed)
	})
}

// readKeys sends one key for each line. A line may be in Go's quotes, which is how the other commands print an unusual key.
func readKeys(in io.Reader, keys chan<- string) error {
	lines := bufio.NewScanner(in)
	for lines.Scan() {
		key := strings.TrimPrefix(lines.Text(), "\uFEFF") // Windows tools start a file with a byte order mark.
		if unquoted, err := strconv.Unquote(key); err == nil && key[0] == '"' {
			key = unquoted
		}
		if key != "" {
			keys <- key
		}
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return fmt.Errorf("a line is longer than %d KB: give one key to a line", bufio.MaxScanTokenSize>>10)
	}
	return lines.Err()
}
