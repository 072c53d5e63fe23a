package main

import (
	"context"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/cloudflare/tableflip"

	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

type serveCommand struct {
	Config  string `short:"c" placeholder:"FILE" help:"The configuration, which SIGHUP reloads. Without one the proxy only relays: to add rules later with no restart, give an empty file."`
	Listen  string `placeholder:"ADDR" help:"Overrides listen."`
	Admin   string `placeholder:"ADDR" help:"Overrides admin."`
	Redis   string `placeholder:"URL" help:"Overrides redis.url."`
	PIDFile string `name:"pid-file" placeholder:"FILE" help:"Where to write the ID of the serving process, which an upgrade by SIGUSR2 changes."`
}

func (*serveCommand) Help() string {
	return `It takes these signals:

  SIGHUP   Reload the configuration, with no connection dropped. A bad file
           changes nothing. The log names any setting that needs a restart.
  SIGTERM  Fail the readiness probes, serve on for drain_delay, give commands
           in flight 10 s, and exit with 0. SIGINT does the same. A second
           signal ends the process at once.
  SIGUSR1  Log the names of the three hottest keys, which may be secrets.
  SIGUSR2  Start the binary at this process's path, with the same arguments,
           and hand it the listening sockets. This process then closes its
           connections and exits, or serves on if the new one does not start.

Logs go to standard error, and hold no passwords.

It exits with 1 if the configuration is invalid or an address
cannot be opened. Neither Redis nor any source has to be up.`
}

func (s *serveCommand) Run(ctx context.Context) error {
	// These signals are caught before any slow step, since by default SIGHUP ends the process.
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR2)
	defer signal.Stop(signals)

	cfg, err := s.read()
	if err != nil {
		return err
	}
	spareOneCore()
	upgrader, err := tableflip.New(tableflip.Options{PIDFile: s.PIDFile})
	if err != nil {
		return err
	}
	server, err := listen(cfg, true, func(address string) (net.Listener, error) { return inherit(upgrader, address) })
	if err != nil {
		return err
	}
	if err := upgrader.Ready(); err != nil {
		return err
	}
	notifyReady()
	slog.Info("serving", "version", currentVersion(), "pid", os.Getpid(), "listen", server.clients.Addr(), "admin", cfg.Admin,
		"redis", policy.Redact(cfg.Redis.URL), "rules", len(cfg.Rules), "rules_hash", cfg.RulesHash())
	go s.handleSignals(ctx, signals, server.proxy, upgrader)

	replaced := make(chan struct{})
	go func() {
		<-upgrader.Exit()
		if ctx.Err() == nil {
			close(replaced)
		}
	}()
	err = server.run(ctx, replaced)
	// Stopping the upgrader removes a Unix socket's file, unless a new process has taken the socket over.
	upgrader.Stop()
	<-upgrader.Exit()
	return err
}

func (s *serveCommand) read() (*policy.Config, error) {
	return policy.ReadFile(s.Config, policy.Overrides{Listen: s.Listen, Admin: s.Admin, RedisURL: s.Redis})
}

func (s *serveCommand) handleSignals(ctx context.Context, signals <-chan os.Signal, p *proxy.Proxy, upgrader *tableflip.Upgrader) {
	for {
		select {
		case <-ctx.Done():
			return
		case received := <-signals:
			switch received {
			case syscall.SIGHUP:
				if s.Config == "" {
					slog.Warn("nothing was reloaded, since serve was started without --config")
				} else {
					_ = p.Reload(s.read) // It has logged the outcome.
				}
			case syscall.SIGUSR2:
				if err := upgrader.Upgrade(); err != nil {
					slog.Error("the upgrade failed; this process goes on serving", "error", err)
				}
			}
		}
	}
}

// inherit takes the socket for address from the process that this one replaces, or else opens it.
func inherit(upgrader *tableflip.Upgrader, address string) (net.Listener, error) {
	network := "tcp"
	name, unix := strings.CutPrefix(address, "unix:")
	if unix {
		network = "unix"
	}
	return upgrader.ListenWithCallback(network, name, func(_, _ string) (net.Listener, error) { return proxy.Listen(address) })
}

// spareOneCore runs one scheduler thread fewer than the machine has cores, unless GOMAXPROCS is set. Redis or the application usually
// runs beside the proxy, and a thread that competes with them for a core slows both down.
func spareOneCore() {
	if cores := runtime.NumCPU(); os.Getenv("GOMAXPROCS") == "" && cores > 1 && runtime.GOMAXPROCS(0) == cores {
		runtime.GOMAXPROCS(cores - 1)
	}
}
