package readthrough_test

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/cache/readthrough"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/wire"
	"github.com/cacheproxy/cacheproxy/policy"
)

func redisStore(t *testing.T) readthrough.Store {
	cfg := policy.Default()
	cfg.Redis.URL = testenv.NewRedis(t).URL()
	watcher, err := wire.NewWatcher()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(watcher.Close)
	redis, err := upstream.New(cfg, upstream.Options{
		Watcher: watcher, Log: slog.New(slog.DiscardHandler), Metrics: stats.Metrics{Registerer: prometheus.NewRegistry()},
		Topology: func(r *upstream.Redis) upstream.Topology { return upstream.NewSingle(r) },
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(redis.Close)
	return readthrough.NewRedisStore(store.DB{Redis: redis}, command.String)
}

// describe has a lease's life only roughly, since time passes between the two stores' answers.
func describe(found readthrough.Finding) string {
	if found.State == readthrough.Leased {
		return fmt.Sprintln(found.State, found.Text, found.Life > time.Second, found.Life > time.Minute)
	}
	return fmt.Sprintln(found.State, found.Text, found.Err)
}

// transcript makes seeded calls with several keys each, and returns what the store answers. It reports false if a lease may have lapsed meanwhile.
func transcript(t *testing.T, s readthrough.Store, seed uint64) (lines []string, inTime bool) {
	ctx, random, began := t.Context(), rand.New(rand.NewPCG(seed, 0)), time.Now()
	fingerprints := map[string]string{}
	for step := range 30 {
		var leases []readthrough.Lease
		var keys [][]byte
		for _, key := range random.Perm(4)[:1+random.IntN(4)] {
			keys = append(keys, fmt.Append(nil, seed, ":", key))
			leases = append(leases, readthrough.Lease{Key: keys[len(keys)-1], Token: fmt.Sprint(random.IntN(2))})
		}
		switch random.IntN(8) {
		case 0, 1, 2:
			for i, found := range s.Acquire(ctx, time.Duration(random.IntN(3))*40*time.Minute, leases...) {
				if found.State == readthrough.Granted {
					fingerprints[fmt.Sprint(leases[i])], found.Text = found.Text, ""
				}
				lines = append(lines, describe(found))
			}
		case 3, 4:
			var fills []readthrough.Fill
			for _, l := range leases {
				fills = append(fills, readthrough.Fill{
					Lease: l, Fingerprint: fingerprints[fmt.Sprint(l)], Missing: random.IntN(3) == 0, Value: fmt.Append(nil, step), Life: time.Hour,
				})
			}
			for _, filled := range s.Fill(ctx, fills...) {
				lines = append(lines, fmt.Sprintln("voided", filled.Voided, filled.Err))
			}
		case 5:
			for _, found := range s.Peek(ctx, keys...) {
				lines = append(lines, describe(found))
			}
			lines = append(lines, fmt.Sprintln("absent", s.Negatives(ctx, keys...)))
			s.Renew(ctx, time.Duration(random.IntN(2))*time.Hour, leases...)
		case 6:
			lines = append(lines, fmt.Sprintln(s.DropNegatives(ctx, keys...)))
		default:
			lines = append(lines, fmt.Sprintln(s.Drop(ctx, keys[:1]...)))
		}
	}
	return lines, time.Since(began) < time.Second
}

func TestBothStoresAnswerAlike(t *testing.T) {
	redis, seen := redisStore(t), map[string]bool{}
	for seed := range uint64(60) {
		got, first := transcript(t, redis, seed)
		want, second := transcript(t, newMemory(), seed)
		for i := 0; first && second && i < len(want); i++ {
			if seen[got[i][:4]] = true; got[i] != want[i] {
				t.Fatalf("seed %d, answer %d: Redis says %q, and the model %q", seed, i, got[i], want[i])
			}
		}
	}
	for _, answer := range []string{"cach", "nega", "gran", "leas", "void"} {
		if !seen[answer] {
			t.Errorf("no answer began with %q", answer)
		}
	}
}
