package stock

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	//go:embed trim.lua
	trimLua string
	//go:embed migrate.lua
	migrateLua string

	trimming  = script.New("stock.trim", "", "TIME HRANDFIELD HDEL", script.Commit, script.Clock, ordersLua, trimLua)
	migrating = script.New("stock.migrate", "", "TIME GET PEXPIRETIME HGET DEL HSET", script.Commit, script.Clock, ordersLua, migrateLua)
)

const (
	ordersKind = "orders"
	// oldOrderKind starts the names of format 1, which had a key with an expiry for each order.
	oldOrderKind = "order"
	// ordersGlob matches the names of both kinds.
	ordersGlob = command.ReservedPrefix + "order*"

	// A key's orders are checked trimSample at a time, until at most a tenth of a sample has lapsed.
	trimSample = 200
	// longestOrderPause is the pause between sweeps, unless orders are remembered for less.
	longestOrderPause = 10 * time.Minute
)

// orderSweeper scans for lapsed orders, since only a new order deletes others and an idle key gets none. It also moves orders of format 1,
// which have an expiry and so can be evicted, into their key's hash.
type orderSweeper struct {
	*Stock
	warnings stats.Throttle
	// migrated has an entry for each database that is being swept: true once a sweep has left no order in format 1.
	migrated sync.Map
}

// watch starts sweeping a database, unless that has begun. It does not block.
func (s *orderSweeper) watch(db int) {
	if _, begun := s.migrated.LoadOrStore(db, false); !begun {
		s.tasks.Go(func() { s.sweepForever(db) })
	}
}

func (s *orderSweeper) sweepForever(db int) {
	ctx := s.tasks.Context()
	for afterFailure := leastSweepPause; ; {
		var scans atomic.Int64
		var failure atomic.Pointer[error]
		err := s.redis.Scan(ctx, db, ordersGlob, func(names []string) error {
			scans.Add(1)
			// A key that fails, as one in a moving slot may, must not end the sweep for the others.
			if err := errors.Join(s.migrate(ctx, db, names), s.trim(ctx, db, names)); err != nil {
				failure.Store(&err)
			}
			return nil
		})
		if last := failure.Load(); last != nil {
			err = *last
		}
		pause := s.interval()
		if err == nil {
			s.migrated.Store(db, true)
		} else if ctx.Err() == nil {
			s.warnings.Warn(s.log, "cannot sweep remembered orders", "db", db, "error", err)
			pause = min(pause, afterFailure)
			afterFailure = 2 * pause
		}
		if !wake.Sleep(ctx, max(pause, sweepPause(scans.Load()))) {
			return
		}
	}
}

func (s *orderSweeper) interval() time.Duration {
	interval := longestOrderPause
	for _, r := range s.rules.Load().Config.Rules {
		if r.Kind == policy.Stocking {
			interval = min(interval, r.Stock.RememberIDs)
		}
	}
	return interval
}

// migrate moves those of names that are orders of format 1.
func (s *orderSweeper) migrate(ctx context.Context, db int, names []string) error {
	var migrations [][]byte
	for _, name := range names {
		if key, order, ok := parseOldOrderKey(name); ok {
			migrations = append(migrations, migration(key, order))
		}
	}
	_, err := s.runner.Own(ctx, db, migrations...)
	return err
}

// trim deletes lapsed orders from those of names that hold a key's orders.
func (s *orderSweeper) trim(ctx context.Context, db int, names []string) (failure error) {
	var trims [][]byte
	for _, name := range names {
		if kind, _, _ := command.CompanionOwner(name); kind == ordersKind {
			trims = append(trims, trimming.Eval([]string{name}, strconv.Itoa(trimSample)).Raw)
		}
	}
	for len(trims) > 0 {
		replies, err := s.runner.Own(ctx, db, trims...)
		var again [][]byte
		for i, reply := range replies {
			if lapsed, _ := resp.Int(reply); lapsed > trimSample/10 {
				again = append(again, trims[i])
			}
		}
		trims, failure = again, cmp.Or(failure, err)
	}
	return failure
}

// migrateBefore moves an order of format 1 ahead of a take or a return. Their scripts read such an order themselves, but cannot if it lies
// on the other node of a moving slot. So this is needed only on a Cluster, and only until a sweep has moved every order.
func (s *orderSweeper) migrateBefore(at stockKey, order string) error {
	if !s.redis.Clustered() || order == "" {
		return nil
	}
	if done, _ := s.migrated.Load(at.db); done == true {
		return nil
	}
	own := s.redis.OwnIdentity(at.db, 2)
	reply := s.redis.Do(own, resp.Command("EXISTS", oldOrderKey(at.key, order)))[0]
	if n, _ := resp.Int(reply); n == 1 {
		reply = s.redis.Do(own, migration(at.key, order))[0]
	}
	// If the proxy's own user has no right to the keys, the take or return goes ahead, and its script looks for the order.
	if resp.IsError(reply) && !resp.IsRefusal(reply) {
		return resp.Err(reply)
	}
	return nil
}

func migration(key, order string) []byte {
	return migrating.Eval([]string{key, command.Companion(ordersKind, []byte(key)), oldOrderKey(key, order)}, order).Raw
}

// oldOrderKey ends with the ID's length, which tells where the ID begins whatever bytes it holds.
func oldOrderKey(key, order string) string {
	return command.CompanionV1(oldOrderKind, []byte(key)) + ":" + order + ":" + strconv.Itoa(len(order))
}

func parseOldOrderKey(name string) (key, order string, ok bool) {
	end := strings.LastIndexByte(name, ':')
	length, _ := strconv.Atoi(name[end+1:])
	if length < 1 || length >= end {
		return "", "", false
	}
	_, owner, _ := command.CompanionOwner(name[:end-length-1])
	key, order = string(owner), name[end-length:end]
	return key, order, name == oldOrderKey(key, order)
}
