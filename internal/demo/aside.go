package demo

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
)

const (
	// The cache-aside scenes use their own user IDs: stampedeUser for the stampede, and the following IDs for the updates.
	stampedeUser = 10
	updates      = 5
	readsAfter   = 10 // reads after each update
)

// performAside runs the very same cache-aside code on Redis alone and through the proxy.
func (s *Stage) performAside(ctx context.Context, out io.Writer, direct, proxied *redis.Client) error {
	clients := [...]*redis.Client{direct, proxied}
	apps := [...]application{{direct, "demo:plain:", s.db}, {proxied, asidePrefix, s.db}}
	for _, app := range apps {
		// An earlier run may have used the same Redis.
		for id := stampedeUser; id <= stampedeUser+updates; id++ {
			if err := app.redis.Del(ctx, app.key(id)).Err(); err != nil {
				return err
			}
		}
	}
	fmt.Fprintf(out, "\n1. An unchanged application: GET, and on a miss the query and SET. The rule is prefix: %q, recomputable: true, hold: 3s.\n", asidePrefix)

	fmt.Fprintf(out, "\nStampede: %d readers miss one key at once\n", crowd)
	for i, app := range apps {
		before := queries.Load()
		if err := stampedeOfWorkers(ctx, app, clients[i], direct); err != nil {
			return err
		}
		fmt.Fprintf(out, "  %-18s queries: %3d\n", sides[i], queries.Load()-before)
	}

	fmt.Fprintf(out, "\nUpdates: %d times, UPDATE and DEL while a load of the old row is running, then %d reads\n", updates, readsAfter)
	for i, app := range apps {
		before := queries.Load()
		stale, err := s.staleReads(ctx, app)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "  %-18s queries: %3d   stale reads: %2d of %d\n", sides[i], queries.Load()-before, stale, updates*readsAfter)
	}
	return nil
}

// stampedeOfWorkers gives each reader its own open connection, as a web server's workers have. The queries are held back until every
// reader has begun one, or until the proxy has a reader waiting. So the readers overlap even on a busy machine.
func stampedeOfWorkers(ctx context.Context, app application, client, direct *redis.Client) error {
	workers := make([]application, crowd)
	for i := range workers {
		conn := client.Conn()
		defer conn.Close()
		if err := conn.Ping(ctx).Err(); err != nil {
			return err
		}
		workers[i] = application{conn, app.prefix, app.db}
	}
	before := queries.Load()
	met := func() bool {
		return queries.Load()-before >= crowd || aside.Wanted(ctx, direct, app.key(stampedeUser))
	}
	return duringQueries(ctx, crowd, func(i int) error {
		_, err := workers[i].read(ctx, stampedeUser)
		return err
	}, 1, func() error {
		await(ctx, met)
		return nil
	})
}

// staleReads counts the reads that give a user's old name after its update has ended.
func (s *Stage) staleReads(ctx context.Context, app application) (stale int, err error) {
	for id := stampedeUser + 1; id <= stampedeUser+updates; id++ {
		if err := s.updateDuringLoad(ctx, app, id); err != nil {
			return 0, err
		}
		for range readsAfter {
			value, err := app.read(ctx, id)
			if err != nil {
				return 0, err
			}
			if !strings.Contains(value, newName) {
				stale++
			}
		}
	}
	return stale, nil
}
