// Command bench measures cacheproxy from outside. It starts its own servers and proxies on
// loopback, compares them within one run, and prints Markdown with each goal and whether it is met.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"
	"github.com/redis/go-redis/v9/logging"
)

type suite struct {
	name string
	run  func(*lab)
}

var suites = []suite{
	{"relay", relaySuite},
	{"miss", missSuite},
	{"write", writeSuite},
	{"stampede", stampedeSuite},
	{"incident", incidentSuite},
	{"invalidation", invalidationSuite},
	{"memory", memorySuite},
	{"sale", saleSuite},
	{"baseline", baselineSuite},
}

type options struct {
	Suites   []string          `arg:"" optional:"" name:"suite" enum:"${suites}" help:"Any of ${suites}. By default all."`
	Quick    bool              `help:"Use one short round and the smallest sizes, to see that everything works. The figures mean nothing."`
	Rounds   int               `default:"7" help:"The rounds of each comparison of rates."`
	RunTime  time.Duration     `default:"500ms" help:"The length of one side's turn in one round."`
	Only     *regexp.Regexp    `placeholder:"REGEXP" help:"Run only the workloads whose names match."`
	Compare  map[string]string `placeholder:"NAME=ADDR" help:"Another proxy for the relay suite to measure beside twemproxy and HAProxy. Keys under ${prefix} are written and deleted there."`
	Redis    string            `placeholder:"ADDR" help:"The Redis for that comparison, so that the other proxy can front it too. Keys under ${prefix} are written and deleted there; nothing is flushed."`
	Binary   string            `type:"existingfile" placeholder:"FILE" help:"The cacheproxy to measure. By default it is built from this checkout."`
	Baseline string            `type:"existingfile" placeholder:"FILE" help:"Another cacheproxy, such as the last release. The baseline suite runs only with this, and compares their CPU time."`
	Out      string            `type:"path" placeholder:"DIR" help:"Where the incident suite's chart goes. By default a new temporary folder."`
}

// Validate is called by kong.
func (o *options) Validate() error {
	if o.Rounds <= 0 || o.RunTime <= 0 {
		return errors.New("--rounds and --run-time must be positive")
	}
	for name := range o.Compare {
		if slices.Contains([]string{direct, noise, twemproxy, haproxy, cacheproxy}, name) {
			return fmt.Errorf("--compare: the name %s is taken", name)
		}
	}
	return nil
}

func newParser(o *options) *kong.Kong {
	var names []string
	for _, s := range suites {
		names = append(names, s.name)
	}
	return kong.Must(o, kong.Name("bench"), kong.Vars{"suites": strings.Join(names, ", "), "prefix": keyPrefix},
		kong.Description("Measures cacheproxy against servers that it starts itself. Run it on an idle Linux machine. "+
			"It exits with 1 if a workload fails or gets a wrong result, and with 0 if goals are merely missed."))
}

func main() {
	var o options
	parser := newParser(&o)
	_, err := parser.Parse(os.Args[1:])
	parser.FatalIfErrorf(err)
	logging.Disable() // go-redis would log each server that is killed on purpose.

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = run(ctx, o, os.Stdout, os.Stderr)
	stop()
	parser.FatalIfErrorf(err)
}

func run(ctx context.Context, o options, out, progress io.Writer) error {
	l := &lab{scope: scope{ctx: ctx}, options: &o, report: &report{out: out, log: progress, began: time.Now()}}
	defer l.close()
	if err := l.prepare(); err != nil {
		return err
	}
	for _, s := range suites {
		if ctx.Err() == nil && (len(o.Suites) == 0 || slices.Contains(o.Suites, s.name)) {
			l.beginSuite(s.name)
			s.run(l)
			l.endSuite()
		}
	}
	return errors.Join(l.finish(), context.Cause(ctx))
}
