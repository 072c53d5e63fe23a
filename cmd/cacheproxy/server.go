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
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/policy"
	"github.com/cacheproxy/cacheproxy/proxy"
)

const (
	// drainTimeout is how long commands in flight get to finish at shutdown.
	drainTimeout = 10 * time.Second
	// handoverDelay lets a client that connected just before an upgrade send its first commands.
	handoverDelay = 2 * time.Second
)

// server is a proxy with its addresses open.
type server struct {
	proxy          *proxy.Proxy
	clients, admin net.Listener // admin is nil when it is turned off
}

// listen opens the addresses of cfg with open, which takes host:port or unix:/path, and makes the proxy. With inFleet, the proxy lists
// itself in Redis, so that it and the other proxies there compare their rules.
func listen(cfg *policy.Config, inFleet bool, open func(address string) (net.Listener, error)) (_ *server, err error) {
	s := &server{}
	defer func() {
		if err != nil {
			s.closeListeners()
		}
	}()
	if s.clients, err = open(cfg.Listen); err != nil {
		return nil, fmt.Errorf("cannot open the address for clients (the setting listen): %w", err)
	}
	if cfg.Admin != "" {
		if s.admin, err = open(cfg.Admin); err != nil {
			return nil, fmt.Errorf("cannot open the address for metrics (the setting admin): %w", err)
		}
	}
	options := proxy.Options{Version: currentVersion()}
	if host, _ := os.Hostname(); inFleet {
		options.Instance = host + " " + s.clients.Addr().String()
	}
	if s.proxy, err = proxy.New(cfg, options); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *server) closeListeners() {
	for _, listener := range []net.Listener{s.clients, s.admin} {
		if listener != nil {
			_ = listener.Close()
		}
	}
}

// run serves until ctx ends or another process has taken the addresses over, and then drains.
func (s *server) run(ctx context.Context, replaced <-chan struct{}) error {
	web := &http.Server{Handler: s.proxy.Admin(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	defer s.logHotKeysOnSignal()()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return unlessClosed(s.proxy.Serve(s.clients)) })
	if s.admin != nil {
		group.Go(func() error { return unlessClosed(web.Serve(s.admin)) })
	}
	group.Go(func() error {
		select {
		case <-ctx.Done():
			// The admin address stays open, and says that the proxy is not ready.
			delay := s.proxy.Drain()
			slog.Info("stopping", "drain_delay", delay)
			notifyStopping(delay + 2*drainTimeout)
			time.Sleep(delay)
		case <-replaced:
			// The sockets stay open in the new process, which gets every new client and probe.
			s.closeListeners()
			web.SetKeepAlivesEnabled(false)
			slog.Info("handed over to the new process")
			time.Sleep(handoverDelay)
			_ = web.Close() // Otherwise a probe on an open connection would hear from this process that the proxy is not ready.
			// Open connections are not handed over. They are served for drain_delay in all, and then closed.
			time.Sleep(s.proxy.Drain() - handoverDelay)
		}
		drain, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		if s.proxy.Shutdown(drain) != nil {
			slog.Warn("disconnected clients whose commands did not finish in time", "waited", drainTimeout)
		}
		return unlessClosed(web.Close())
	})
	return group.Wait()
}

func (s *server) logHotKeysOnSignal() (stop func()) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	go func() {
		for range signals {
			s.proxy.LogHotKeys()
		}
	}()
	return func() {
		signal.Stop(signals)
		close(signals)
	}
}

func unlessClosed(err error) error {
	if errors.Is(err, proxy.ErrClosed) || errors.Is(err, http.ErrServerClosed) || errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}
