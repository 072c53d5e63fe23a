package main

import (
	"context"
	"fmt"
	"io"
	"strings"
)

type suggestCommand struct {
	adminFlag
}

func (*suggestCommand) Help() string {
	return `It prints up to five cache-aside rules as YAML, ordered by the load time that they would have saved. A load is the time from a miss
to the write that answers it. You can append the output to a file that has no rules. Keys that already have a rule are left out:
put the new rules at the end of your list.

A rule gets a hold if its loads outlast the default. Only you can confirm recomputable, so that line is a comment. The lines below it
name the writes seen that a plain cache does not need, but a lock that was not taken meanwhile leaves no sign.

Each proxy samples its own traffic, unless admin is off. Let it run for several TTLs, and through any scheduled jobs. Ask a proxy that has
whole application instances to itself, or it sees misses without their fills. Past 1,000 commands a second, or 128 on one key,
the counts are estimates, and the output says so. Loads of over 30 s, and reads inside MULTI or a script, are not seen.

Keys may be secrets, so a word is shown only if it looks like a name and stands at the same place in ten different keys. The rest becomes
<int>, <uuid> or <text>. A few keys therefore get a short prefix, which you can lengthen. A user's name that is part of ten keys can appear.

It exits with 1 if no proxy answers at --admin.`
}

func (s *suggestCommand) Run(ctx context.Context, out io.Writer) error {
	rules, err := s.get(ctx, "/suggest")
	if err != nil {
		return err
	}
	if !strings.HasPrefix(strings.TrimSpace(rules), "#") {
		return fmt.Errorf("--admin names a server that gave no rules, but %.200q", rules)
	}
	_, err = io.WriteString(out, rules)
	return err
}
