package upstream_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

var anonymous = upstream.Identity{Protocol: 2}

func connect(t *testing.T, args ...string) (*upstream.Redis, *testenv.Link, *testenv.Redis) {
	server := testenv.NewRedis(t, args...)
	link := testenv.NewLink(t, server.Addr)
	cfg := policy.Default()
	cfg.Redis.URL = "redis://" + link.Addr
	watcher, err := wire.NewWatcher()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(watcher.Close)
	r, err := upstream.New(cfg, upstream.Options{
		Watcher: watcher, Log: slog.New(slog.DiscardHandler), Metrics: stats.Metrics{Registerer: prometheus.NewRegistry()},
		Topology: func(r *upstream.Redis) upstream.Topology { return upstream.NewSingle(r) },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Close)
	r.AwaitCommands()
	return r, link, server
}

type outcome struct {
	reply string
	err   error
}

type outcomes chan outcome

func (o outcomes) Receive(reply []byte) upstream.Flusher {
	o <- outcome{reply: string(bytes.TrimSpace(reply))}
	return nil
}

func (o outcomes) Fail(err error) upstream.Flusher {
	o <- outcome{err: err}
	return nil
}

type sender interface {
	Send(raw []byte, replies int, r upstream.Receiver)
	Flush()
}

func send(route sender, command string) outcomes {
	o := make(outcomes, 1)
	route.Send(resp.Command(strings.Fields(command)...), 1, o)
	route.Flush()
	return o
}

func (o outcomes) expect(t *testing.T, reply string, err error) {
	t.Helper()
	if got := <-o; got.reply != reply || !errors.Is(got.err, err) {
		t.Errorf("got %q and %v, want %q and %v", got.reply, got.err, reply, err)
	}
}

func TestARouteThatHasLostACommandSendsNoOther(t *testing.T) {
	r, link, _ := connect(t)
	unlucky, idle := r.Shared(anonymous, 0), r.Shared(anonymous, 0)
	send(unlucky, "INCR n").expect(t, ":1", nil)
	send(idle, "INCR n").expect(t, ":2", nil)
	link.CutOnReply()
	send(unlucky, "INCR n").expect(t, "", upstream.ErrOutcomeUnknown)
	send(idle, "INCR n").expect(t, ":4", nil)
	send(unlucky, "INCR n").expect(t, "", upstream.ErrNotSent)
	send(r.Shared(anonymous, 0), "INCR n").expect(t, ":5", nil)
}

// readOnASpare finds the key n. A read that finds no spare ready waits on the stalled connection, so each try is a new client's.
func readOnASpare(t *testing.T, r *upstream.Redis) {
	var reads []outcomes
	testenv.Eventually(t, "a spare answers a read", func() bool {
		reads = append(reads, send(r.Shared(anonymous, 0), "EXISTS n"))
		return slices.ContainsFunc(reads, func(read outcomes) bool { return len(read) > 0 && (<-read).reply == ":1" })
	})
}

func TestASlowSpareSendsNoReaderBehindAPausedWriter(t *testing.T) {
	r, link, server := connect(t)
	writer := r.Shared(anonymous, 0)
	send(writer, "SET n 1").expect(t, "+OK", nil)
	server.Client().Do(t.Context(), "CLIENT", "PAUSE", 60000, "WRITE")
	send(writer, "INCR n")
	readOnASpare(t, r)

	// A further spare is dialed once the first counts as stalled, and cannot be ready while Redis is frozen.
	server.Freeze()
	dialed := link.Accepted()
	var reads []outcomes
	testenv.Eventually(t, "a further spare", func() bool {
		stalled := link.Accepted() > dialed
		reads = append(reads, send(r.Shared(anonymous, 0), "EXISTS n"))
		return stalled
	})
	server.Thaw()
	testenv.Eventually(t, "every read's reply", func() bool {
		return !slices.ContainsFunc(reads, func(read outcomes) bool { return len(read) == 0 })
	})
	for _, read := range reads {
		read.expect(t, ":1", nil)
	}
}

func TestAClientWithAReplyOutstandingStaysOnAStalledConnection(t *testing.T) {
	r, _, server := connect(t)
	writer := r.Shared(anonymous, 0)
	send(writer, "INCR n").expect(t, ":1", nil)
	server.Client().Do(t.Context(), "CLIENT", "PAUSE", 60000, "WRITE")
	written := send(writer, "INCR n")
	readOnASpare(t, r)
	behind := send(writer, "INCRBY n 0")
	ownRead := send(writer, "EXISTS none")
	readOnASpare(t, r)
	if len(ownRead) > 0 {
		t.Error("the writer's read overtook its write")
	}
	server.Client().Do(t.Context(), "CLIENT", "UNPAUSE")
	written.expect(t, ":2", nil)
	behind.expect(t, ":2", nil)
}

func TestClientsAreSpreadOverOneConnectionForEveryTwoThreads(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(6))
	r, _, _ := connect(t)
	ids := map[string]bool{}
	for clientID := range 12 {
		ids[(<-send(r.Shared(anonymous, clientID), "CLIENT ID")).reply] = true
	}
	// A slow moment may add a spare.
	if len(ids) < 3 || len(ids) > 6 {
		t.Errorf("12 clients used the connections %v", ids)
	}
}

func TestNothingIsSentUntilRedisAcceptsTheIdentity(t *testing.T) {
	r, _, server := connect(t, strings.Fields("--user app on >pw ~* +@all")...)
	login := func(password string) upstream.Login {
		return upstream.Login{Given: true, User: "app", Password: password}
	}
	send(r.Shared(upstream.Identity{Login: login("wrong"), Protocol: 2}, 0), "INCR n").expect(t, "", upstream.ErrLogin)
	send(r.Shared(upstream.Identity{Login: login("pw"), DB: 99, Protocol: 2}, 0), "INCR n").expect(t, "", upstream.ErrNotSent)
	send(r.Shared(upstream.Identity{Login: login("pw"), DB: 1, Protocol: 3}, 0), "GET n").expect(t, "_", nil)
	if keys := server.Client().Info(t.Context(), "keyspace").Val(); strings.Contains(keys, "keys=") {
		t.Errorf("a command ran: %s", keys)
	}
}

func TestCommandsWaitForTheServerCheck(t *testing.T) {
	r, _, _ := connect(t)
	var checks atomic.Int32
	r.AddServerCheck(func(_ context.Context, node string) {
		conn := r.OpenUnchecked(node, anonymous, nil)
		defer conn.Close()
		_, _ = conn.Do(resp.Command("SET", "n", fmt.Sprint(10*checks.Add(1))))
	})
	send(r.Shared(anonymous, 0), "INCR n").expect(t, ":11", nil)
	if n := r.Own(0).Incr(t.Context(), "n").Val(); n <= 20 || n%10 != 1 {
		t.Errorf("go-redis got %d", n)
	}
}

func TestLeavingANodeEndsItsBlockedCommands(t *testing.T) {
	r, _, server := connect(t)
	blocked := send(r.Open("", anonymous, nil), "BLPOP jobs 0")
	server.AwaitBlocked(t, "blpop")
	r.Leave("")
	blocked.expect(t, "", upstream.ErrOutcomeUnknown)
}
