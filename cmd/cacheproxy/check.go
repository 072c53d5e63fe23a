package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

type checkCommand struct {
	Config string `short:"c" required:"" placeholder:"FILE" help:"The configuration."`
}

func (*checkCommand) Help() string {
	return `It changes nothing. It prints a line for the file, Redis, each source, each statement and each change feed, which starts
with ok, warn or FAIL.

It exits with 1 if the file is invalid or a line says FAIL. A serving proxy logs these three findings too:

  commands  FAIL if a rule needs Redis 7, or a command that is unknown or
            denied to the proxy's user.
  eviction  warn if the maxmemory-policy can evict a lock or a sale.
  format    FAIL if a key of a read-through rule already holds a Python, PHP,
            Java or Ruby serialization; under "as: raw" that is a warn. Also
            warn for any other format than the rule's, or if the rule has no
            keys yet and its prefix or the keys beside it are a framework's.

For format it reads up to 50 keys of each rule, from among the first million in Redis. A serving proxy searches the first 50,000,
at its start and for a new rule. Neither can tell a framework's JSON from the rule's.`
}

func (c *checkCommand) Run(ctx context.Context, out io.Writer) error {
	cfg, err := policy.ReadFile(c.Config, policy.Overrides{})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "ok    %s\n", c.Config)
	failed := false
	for _, finding := range proxy.Check(ctx, cfg, proxy.Options{}) {
		switch {
		case finding.Err != nil:
			failed = true
			fmt.Fprintf(out, "FAIL  %s: %s\n", finding.Name, indented(finding.Err.Error()))
		case finding.Warning != "":
			fmt.Fprintf(out, "warn  %s: %s\n", finding.Name, indented(finding.Warning))
		default:
			fmt.Fprintf(out, "ok    %s\n", finding.Name)
		}
		for line := range strings.Lines(finding.Detail) {
			fmt.Fprintf(out, "      %s\n", strings.TrimSuffix(line, "\n"))
		}
	}
	if failed {
		return errors.New("the check failed")
	}
	return nil
}

// indented keeps the further lines of one finding out of the column of ok, warn and FAIL.
func indented(text string) string { return strings.ReplaceAll(text, "\n", "\n      ") }
