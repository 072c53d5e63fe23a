package main

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// The steps are those of docs/adopting.md.
func TestAdoptingSuggestedRulesFailsNoCall(t *testing.T) {
	t.Parallel()
	listen, admin := testenv.NewPort(t), testenv.NewPort(t)
	first := "redis:\n  url: " + testenv.NewRedis(t).URL()
	file := configFile(t, first)
	p := start(t, "serve", "--config", file, "--listen", listen.Addr, "--admin", admin.Addr)
	p.awaits("msg=serving")

	// This client neither retries nor redials in silence.
	steady := redis.NewClient(&redis.Options{Addr: listen.Addr, MaxRetries: -1, ReadTimeout: time.Minute})
	defer steady.Close()
	conn := steady.Conn()
	defer conn.Close()
	var calls atomic.Int64
	var load sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer load.Wait()
	defer stop()
	load.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			if n, err := conn.Incr(t.Context(), "report:count").Result(); n != calls.Add(1) {
				t.Errorf("call %d gave %d, %v", calls.Load(), n, err)
				return
			}
		}
	})

	one, other := proxytest.Dial(t, listen.Addr), proxytest.Dial(t, listen.Addr)
	for id := range 20 {
		get, set := fmt.Sprint("GET report:", id), fmt.Sprint("SETEX report:", id, " 300 v")
		one.Must(get, "nil")
		other.Must(get, "nil")
		one.Must(set, "OK")
		other.Must(set, "OK")
	}
	write(t, file, first+start(t, "suggest", "--admin", admin.Addr).exits(0, `prefix: "report:"`).stdout.String())
	start(t, "explain", "--config", file, "report:7").exits(0, "cache-aside rule")
	start(t, "check", "--config", file).exits(0)
	p.signal(syscall.SIGHUP).awaits(`reloaded the configuration" rules=1`)

	before := calls.Load()
	testenv.Eventually(t, "calls under the rule", func() bool { return calls.Load() > before+20 || t.Failed() })
	one.Must("GET report:7", "v")
	if !strings.Contains(get(t, "http://"+admin.Addr+"/metrics"), `rule="report:*"`) || strings.Contains(p.output(), "restart") {
		t.Error("the rule is not wholly in force")
	}
}

func TestSuggestSaysWhenItHasTheWrongAddress(t *testing.T) {
	t.Parallel()
	_, _, listen, _ := serve(t, proxytest.On(testenv.NewRedis(t)))
	start(t, "suggest", "--admin", listen.Addr).exits(1, "not its listen")
	start(t, "suggest", "--admin", testenv.NewPort(t).Addr).exits(1, "no proxy answers")
}
