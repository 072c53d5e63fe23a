package status

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/internal/upstream/cluster"
)

// The first words of the names of the checks of Redis.
const (
	redisCheck   = "redis"
	writesCheck  = "writes"
	primaryCheck = "primary"
)

// writeProbe is a script that writes nothing. A "#!lua" line without the flag no-writes declares that a script may write, so Redis
// refuses the probe whenever it would refuse a write.
const writeProbe = "#!lua\nreturn 1"

var refusals = map[string]string{
	"OOM":        "it is out of memory",
	"READONLY":   "it is a replica",
	"MISCONF":    "it cannot write to its disk",
	"NOREPLICAS": "it has too few replicas",
}

// CheckWrites returns a check for each primary that refuses writes, or that does not answer in a Cluster.
// Other errors prove nothing, since the proxy's own user may have no right to run scripts.
func CheckWrites(ctx context.Context, upstream *upstream.Redis) (failed []feature.Check) {
	var mu sync.Mutex
	_ = upstream.EachPrimary(ctx, 0, func(ctx context.Context, node *redis.Client) error {
		err := node.Eval(ctx, writeProbe, nil).Err()
		if err == nil {
			return nil
		}
		mu.Lock()
		defer mu.Unlock()
		code, _, _ := strings.Cut(err.Error(), " ")
		_, answered := errors.AsType[redis.Error](err)
		switch address := cluster.Announced(node.Options().Addr, upstream.Primaries()); {
		case refusals[code] != "":
			check := feature.Check{Name: writesCheck, Err: errors.New(code + ": " + refusals[code])}
			if upstream.Clustered() {
				check.Name += " on " + address
			}
			failed = append(failed, check)
		case !answered && upstream.Clustered():
			failed = append(failed, feature.Check{Name: primaryCheck + " " + address, Err: err})
		}
		return nil
	})
	slices.SortFunc(failed, func(a, b feature.Check) int { return strings.Compare(a.Name, b.Name) })
	return failed
}
