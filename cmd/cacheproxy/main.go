// Command cacheproxy is a caching proxy that speaks the Redis protocol.
package main

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/alecthomas/kong"
	"github.com/redis/go-redis/v9"
)

type cli struct {
	Serve   serveCommand   `cmd:"" help:"Run the proxy."`
	Demo    demoCommand    `cmd:"" help:"Show the protections working. Needs nothing installed."`
	Check   checkCommand   `cmd:"" help:"Validate a configuration, reach Redis and each source, and prepare each statement."`
	Explain explainCommand `cmd:"" help:"Say which rule a key falls under, why, and what the rule does."`
	Suggest suggestCommand `cmd:"" help:"Print rules proposed from the traffic that a running proxy has seen."`
	Health  healthCommand  `cmd:"" help:"Probe a running proxy, and exit with 1 if it fails."`
	Inspect inspectCommand `cmd:"" help:"Show what is cached for a key, and what its source gives. Changes nothing."`
	Purge   purgeCommand   `cmd:"" help:"Invalidate the keys of cache rules that match a pattern."`
	Warm    warmCommand    `cmd:"" help:"Load the read-through keys on standard input, one to a line."`
	Audit   auditCommand   `cmd:"" help:"Compare cached read-through keys with their source, and print those that differ."`
	Version versionCommand `cmd:"" help:"Print the version."`

	LogLevel  slog.Level `default:"info" placeholder:"LEVEL" help:"debug, info, warn or error. By default info."`
	LogFormat string     `default:"text" enum:"text,json" placeholder:"FORMAT" help:"text or json. By default text."`
}

func main() {
	var flags cli
	command := kong.Parse(&flags, kong.Name("cacheproxy"), kong.Description("A caching proxy that speaks the Redis protocol."), kong.UsageOnError())

	options := &slog.HandlerOptions{Level: flags.LogLevel}
	var handler slog.Handler = slog.NewTextHandler(os.Stderr, options)
	if flags.LogFormat == "json" {
		handler = slog.NewJSONHandler(os.Stderr, options)
	}
	slog.SetDefault(slog.New(handler))
	redis.SetLogger(redisLog{})

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	command.BindTo(ctx, (*context.Context)(nil))
	command.BindTo(os.Stdout, (*io.Writer)(nil))
	if err := command.Run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// redisLog sends go-redis's log to the debug level. The proxy itself reports the errors that matter.
type redisLog struct{}

func (redisLog) Printf(ctx context.Context, format string, args ...any) {
	slog.DebugContext(ctx, fmt.Sprintf(format, args...))
}

// version is set when a release is built.
var version string

type versionCommand struct{}

func (versionCommand) Run(out io.Writer) error {
	_, err := fmt.Fprintln(out, "cacheproxy", currentVersion())
	return err
}

func currentVersion() string {
	if info, ok := debug.ReadBuildInfo(); ok && version == "" {
		return info.Main.Version
	}
	return version
}
