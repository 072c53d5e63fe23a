package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

// drainTimeout is how long commands in flight get to finish at shutdown.
const drainTimeout = 10 * time.Second

type serveCommand struct {
	Config string `short:"c" placeholder:"FILE" help:"The configuration. Without one the proxy only relays."`
	Listen string `placeholder:"ADDR" help:"Overrides listen."`
	Redis  string `placeholder:"URL" help:"Overrides redis.url."`
}

func (s *serveCommand) Run(ctx context.Context) error {
	// Before anything slow: unheard, the signal would end the process.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	read := func() (*policy.Config, error) {
		return policy.ReadFile(s.Config, policy.Overrides{Listen: s.Listen, RedisURL: s.Redis})
	}
	cfg, err := read()
	if err != nil {
		return err
	}
	spareOneCore()
	server, err := listen(cfg, slog.Default())
	if err != nil {
		return err
	}
	slog.Info("serving", "version", currentVersion(), "listen", server.clients.Addr(), "admin", cfg.Admin,
		"redis", policy.Redact(cfg.Redis.URL), "rules", len(cfg.Rules))
	go func() {
		for {
			select {
			case <-hangups:
				_ = server.proxy.Reload(read) // It has logged the outcome.
			case <-ctx.Done():
				return
			}
		}
	}()
	return server.run(ctx)
}

// spareOneCore keeps Go's scheduler off the machine's last core, unless GOMAXPROCS says otherwise.
// Redis or the application usually runs beside the proxy, and threads that compete with it for a core cost more than they do.
func spareOneCore() {
	if cores := runtime.NumCPU(); os.Getenv("GOMAXPROCS") == "" && cores > 1 && runtime.GOMAXPROCS(0) == cores {
		runtime.GOMAXPROCS(cores - 1)
	}
}

// server is a proxy with its addresses open.
type server struct {
	proxy          *proxy.Proxy
	clients, admin net.Listener // admin is nil when it is turned off
}

func listen(cfg *policy.Config, log *slog.Logger) (_ *server, err error) {
	s := &server{}
	defer func() {
		for _, listener := range []net.Listener{s.clients, s.admin} {
			if err != nil && listener != nil {
				_ = listener.Close()
			}
		}
	}()
	if s.clients, err = proxy.Listen(cfg.Listen); err != nil {
		return nil, fmt.Errorf("cannot open the address for clients (the setting listen): %w", err)
	}
	if cfg.Admin != "" {
		if s.admin, err = net.Listen("tcp", cfg.Admin); err != nil {
			return nil, fmt.Errorf("cannot open the address for metrics (the setting admin): %w", err)
		}
	}
	if s.proxy, err = proxy.New(cfg, proxy.Options{Logger: log}); err != nil {
		return nil, err
	}
	return s, nil
}

// run serves until ctx ends, then lets the commands in flight finish.
func (s *server) run(ctx context.Context) error {
	web := &http.Server{Handler: s.proxy.Admin(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return ignore(s.proxy.Serve(s.clients), proxy.ErrClosed) })
	if s.admin != nil {
		group.Go(func() error { return ignore(web.Serve(s.admin), http.ErrServerClosed) })
	}
	group.Go(func() error {
		<-ctx.Done()
		drain, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		// The admin address stays open meanwhile, and says that the proxy is not ready.
		if s.proxy.Shutdown(drain) != nil {
			slog.Warn("disconnected clients whose commands did not finish in time", "waited", drainTimeout)
		}
		return web.Close()
	})
	return group.Wait()
}

func ignore(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}
