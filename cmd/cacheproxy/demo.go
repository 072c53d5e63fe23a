package main

import (
	"context"
	"fmt"
	"io"
	"net"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/demo"
	"github.com/cacheproxy/cacheproxy/proxy"
)

type demoCommand struct {
	Listen string `placeholder:"ADDR" help:"Where the proxy listens. By default 127.0.0.1:6380, or a free port if that is taken."`
	Redis  string `placeholder:"URL" help:"A Redis to use instead of the embedded one. Only keys that start with demo: are touched."`
	Once   bool   `help:"Exit after the demonstration."`
}

func (*demoCommand) Help() string {
	return `It plays a stampede, a missing row and a racing update, with and without the proxy, on an embedded Redis and SQLite.
It then goes on serving with a little traffic, so that you can try commands and open the status page.`
}

func (d *demoCommand) Run(ctx context.Context, out io.Writer) error {
	stage, err := demo.NewStage(d.Listen, d.Redis)
	if err != nil {
		return err
	}
	defer stage.Close()
	// A default address that is taken gives way to a free port. An address that the user chose does not.
	open := func(address string) (net.Listener, error) {
		listener, err := proxy.Listen(address)
		if chosen := d.Listen != "" && address == stage.Config.Listen; err != nil && !chosen {
			return proxy.Listen("127.0.0.1:0")
		}
		return listener, err
	}
	// On the user's own Redis the demo stays out of the fleet, or the real proxies there would warn that its rules differ.
	server, err := listen(stage.Config, d.Redis == "", open)
	if err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return server.run(ctx, nil) })
	group.Go(func() error {
		defer stop()
		if err := stage.Perform(ctx, out, server.clients.Addr()); err != nil {
			return fmt.Errorf("the demo failed: %w", err)
		}
		if !d.Once {
			stage.Linger(ctx, out, server.clients.Addr(), server.admin.Addr())
		}
		return nil
	})
	return group.Wait()
}
