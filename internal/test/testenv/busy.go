package testenv

import (
	"context"
	"os"
	"strings"
	"sync"
	"testing"
	"time"
)

// Block keeps Redis from answering for d, as a slow script does. It returns once Redis has stopped, with a function that waits for the end.
func (r *Redis) Block(t testing.TB, d time.Duration) (await func()) {
	t.Helper()
	const script = `redis.log(redis.LOG_WARNING, ARGV[2])
		local function now() local t = redis.call('TIME') return t[1] * 1000 + t[2] / 1000 end
		local stop = now() + ARGV[1]
		while now() < stop do end`
	began := uniqueName("began")
	var running sync.WaitGroup
	running.Go(func() { r.client.Eval(context.Background(), script, nil, d.Milliseconds(), began) })
	t.Cleanup(running.Wait)
	Eventually(t, "the script has begun", func() bool {
		log, _ := os.ReadFile(r.server.path("log"))
		return strings.Contains(string(log), began)
	})
	return running.Wait
}

// Busy runs a script until kill, and returns once Redis answers BUSY.
func (r *Redis) Busy(t testing.TB) (kill func()) {
	t.Helper()
	ctx := context.Background()
	must(t, r.client.ConfigSet(ctx, "busy-reply-threshold", "10").Err())
	await := r.Block(t, time.Hour)
	kill = sync.OnceFunc(func() {
		r.client.ScriptKill(ctx)
		await()
	})
	t.Cleanup(kill)
	Eventually(t, "Redis is busy", func() bool { return r.client.Ping(ctx).Err() != nil })
	return kill
}
