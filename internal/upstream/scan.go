package upstream

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// scanPage is how many keys Redis looks at for one SCAN.
const scanPage = 1000

// Scan lists the keys in a database that match glob, on every primary. It calls page once for each SCAN, even if that found no
// keys, and may do so from several goroutines at once. An error ends the scan of that primary.
func (r *Redis) Scan(ctx context.Context, db int, glob string, page func(names []string) error) error {
	return r.EachPrimary(ctx, db, func(ctx context.Context, node *redis.Client) error {
		// One connection serves the whole scan, since a cursor means nothing to a server that has restarted.
		conn := node.Conn()
		defer conn.Close()
		for cursor := uint64(0); ; {
			names, next, err := conn.Scan(ctx, cursor, glob, scanPage).Result()
			if err == nil {
				err = page(names)
			}
			if cursor = next; err != nil || cursor == 0 {
				return err
			}
		}
	})
}
