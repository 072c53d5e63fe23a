package main

import (
	"bytes"
	"net"
	"runtime"
	"sync"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// startStub answers every command with value and does nothing else, which shows where the load itself is the limit.
// It has the proxy's sockets and, like the proxy, leaves a core to the load.
func (s *scope) startStub(value string) (target, error) {
	watcher, err := wire.NewWatcher()
	if err != nil {
		return target{}, err
	}
	s.onClose(watcher.Close)
	listener, err := new(net.ListenConfig).Listen(s.ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return target{}, err
	}
	threads := runtime.GOMAXPROCS(max(1, runtime.NumCPU()-1))
	s.onClose(func() {
		_ = listener.Close()
		runtime.GOMAXPROCS(threads)
	})
	reply := redcon.AppendBulkString(nil, value)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go stubServer(watcher.Wrap(conn, nil), reply)
		}
	}()
	return target{name: "a server that does nothing", addr: listener.Addr().String()}, nil
}

// stubServer counts commands by their first byte, which the benchmark's keys do not hold.
func stubServer(conn *wire.Conn, reply []byte) {
	defer conn.Close()
	var mu sync.Mutex
	var out wire.Outbox
	out.Init(&mu, func(error) {})
	out.Attach(conn)
	_ = conn.ReadLoop(func(in []byte) (int, error) {
		mu.Lock()
		defer mu.Unlock()
		for range bytes.Count(in, []byte{'*'}) {
			out.Append(reply)
		}
		out.Flush()
		return len(in), nil
	})
}
