package wire_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/wire"
)

// eachKind runs a scenario on a plain socket and on a wrapped one, which take different paths.
func eachKind(t *testing.T, scenario func(t *testing.T, conn *wire.Conn, peer *net.TCPConn, hungUp <-chan struct{})) {
	for name, wrap := range map[string]func(net.Conn) net.Conn{
		"plain":   func(conn net.Conn) net.Conn { return conn },
		"wrapped": func(conn net.Conn) net.Conn { return struct{ net.Conn }{conn} },
	} {
		t.Run(name, func(t *testing.T) {
			listener := must(net.Listen("tcp", "127.0.0.1:0"))
			defer listener.Close()
			peer := must(net.Dial("tcp", listener.Addr().String()))
			defer peer.Close()
			watcher, hungUp := must(wire.NewWatcher()), make(chan struct{})
			defer watcher.Close()
			conn := watcher.Wrap(wrap(must(listener.Accept())), func() { close(hungUp) })
			defer conn.Close()
			scenario(t, conn, peer.(*net.TCPConn), hungUp)
		})
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func TestReadLoopPassesEveryByteOnceHoweverTheConsumerCutsThem(t *testing.T) {
	eachKind(t, func(t *testing.T, conn *wire.Conn, peer *net.TCPConn, _ <-chan struct{}) {
		want, random := noise(8<<20), rand.New(rand.NewPCG(1, 2))
		go func() {
			_, _ = peer.Write(want)
			_ = peer.CloseWrite()
		}()
		var got []byte
		message := 1
		err := conn.ReadLoop(func(buf []byte) (used int, _ error) {
			for message > 0 && len(buf)-used >= message {
				got, used = append(got, buf[used:used+message]...), used+message
				message = min(1+random.IntN(1<<random.IntN(21)), len(want)-len(got))
			}
			return used, nil
		})
		if !errors.Is(err, io.EOF) || !bytes.Equal(got, want) {
			t.Errorf("got %d of %d bytes, and %v", len(got), len(want), err)
		}
	})
}

func TestAHangUpIsSeenWhileTheConsumerIsBusy(t *testing.T) {
	eachKind(t, func(t *testing.T, conn *wire.Conn, peer *net.TCPConn, hungUp <-chan struct{}) {
		_, _ = peer.Write([]byte("first"))
		var got []byte
		err := conn.ReadLoop(func(buf []byte) (int, error) {
			if got == nil {
				_, _ = peer.Write([]byte(" and last"))
				_ = peer.CloseWrite()
				<-hungUp
			}
			got = append(got, buf...)
			return len(buf), nil
		})
		if !errors.Is(err, io.EOF) || string(got) != "first and last" {
			t.Errorf("got %q and %v", got, err)
		}
	})
}

func TestStopReadingIsNoHangUp(t *testing.T) {
	eachKind(t, func(t *testing.T, conn *wire.Conn, peer *net.TCPConn, hungUp <-chan struct{}) {
		_, _ = peer.Write([]byte("x"))
		err := conn.ReadLoop(func(buf []byte) (int, error) {
			conn.StopReading()
			return len(buf), nil
		})
		select {
		case <-hungUp:
			t.Error("a hang-up was reported")
		default:
		}
		if err == nil || errors.Is(err, io.EOF) {
			t.Errorf("the loop ended with %v", err)
		}
	})
}

func TestAnOutboxNeverWaitsForThePeerAndHonorsAPause(t *testing.T) {
	eachKind(t, func(t *testing.T, conn *wire.Conn, peer *net.TCPConn, _ <-chan struct{}) {
		var mu sync.Mutex
		var out wire.Outbox
		wrote := sync.NewCond(&mu)
		out.Init(&mu, func(error) { wrote.Broadcast() })
		out.Attach(conn)
		want := noise(32 << 20) // more than the sockets hold

		mu.Lock()
		out.Append(want)
		out.Flush()
		out.Pause(true)
		out.Append([]byte("late"))
		out.Flush()
		if out.Len() <= len("late") {
			t.Errorf("%d bytes are left although the peer has read nothing", out.Len())
		}
		out.Pause(false)
		out.Flush()
		mu.Unlock()
		got := make([]byte, len(want)+len("late"))
		if _, err := io.ReadFull(peer, got); err != nil || !bytes.Equal(got, append(want, "late"...)) {
			t.Fatalf("the bytes came changed: %v", err)
		}

		mu.Lock()
		defer mu.Unlock()
		for out.Len() > 0 {
			wrote.Wait()
		}
		out.Pause(true)
		out.Append([]byte("kept"))
		out.Flush()
		if out.Len() != len("kept") {
			t.Errorf("%d bytes are left during a pause", out.Len())
		}
	})
}
