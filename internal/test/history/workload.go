package history

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	prefix = "history:"
	// The sleep comes after the row is read. Each write draws its row's delay anew.
	loadQuery  = "SELECT version FROM history, pg_sleep(delay) WHERE id = :id"
	writeQuery = "UPDATE history SET version = version + 1, delay = $2 WHERE id = $1 RETURNING version"
	// No entry expires during a run, so nothing but a delete ends a stale one.
	entryTTL = 24 * time.Hour
	// failurePause keeps a client from spinning on a server that is down.
	failurePause = 2 * time.Millisecond
)

// Rule returns the workload's read-through rule, as an item of a configuration's rules.
// Further settings, such as "    local: 1s\n", may follow it.
func Rule(source string) string {
	return fmt.Sprintf("  - prefix: %q\n    params: \"<id:int>\"\n    ttl: %v\n    load: {source: %s, as: raw, query: %q}\n",
		prefix, entryTTL, source, loadQuery)
}

// AsideRule is the workload's rule for CacheAside, as an item of a configuration's rules.
const AsideRule = "  - prefix: \"" + prefix + "\"\n    recomputable: true\n"

// Server is a proxy or Redis itself.
type Server struct {
	Addr string
	// Restart, unless nil, kills the server and returns the address of its replacement.
	Restart func() (addr string, err error)
}

// Workload is a run's settings. With one Seed, each client makes the same choices, and the faults come in the same order.
type Workload struct {
	DB      *sql.DB // PostgreSQL, in which Run replaces the table "history"
	Servers []Server
	Cuts    []func() // each cuts a link
	// CacheAside makes readers fill misses themselves, with a query and a SET, as an application with no proxy does.
	CacheAside bool

	Seed         uint64
	Operations   int // that succeed
	Clients      int
	Keys         int
	WriteShare   float64       // of the operations, from 0 to 1
	MaxLoadDelay time.Duration // between a load's reading of its row and its end
	FaultEvery   int           // operations to each restart or cut; 0 for none
	Allowance    time.Duration // see Check
}

// Result is what a run saw.
type Result struct {
	Reads, Writes int
	Failures      int // operations that ended in an error, and so promise nothing
	Faults        int
	Elapsed       time.Duration
	Stale         []StaleRead
	// Late counts the stale reads that are left out of Stale because their values are Unguarded, as they may be on a busy machine.
	Late int
}

type run struct {
	Workload
	addrs   []atomic.Pointer[string]
	clients []*redis.Client
	began   time.Time

	done, failures atomic.Int64
	lastFailure    atomic.Pointer[error]
	faultDue       chan struct{}

	mu    sync.Mutex
	fills []Op
}

// Run carries out the workload and checks its history. It calls Restart and Cuts on the caller's goroutine.
// Operations that fail are made up for, so only ctx ends a run whose servers never answer.
func (w Workload) Run(ctx context.Context) (Result, error) {
	r := &run{Workload: w, addrs: make([]atomic.Pointer[string], len(w.Servers)), faultDue: make(chan struct{}, 1)}
	for i, server := range w.Servers {
		r.addrs[i].Store(&server.Addr)
		client := r.newClient(i)
		defer client.Close()
		r.clients = append(r.clients, client)
	}
	if err := r.reset(ctx); err != nil {
		return Result{}, err
	}

	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	r.began = time.Now()
	histories := make([][]Op, w.Clients)
	var clients sync.WaitGroup
	for i := range histories {
		clients.Go(func() { histories[i] = r.work(ctx, rand.New(rand.NewPCG(w.Seed, uint64(i)+1))) })
	}
	go func() {
		clients.Wait()
		close(r.faultDue)
	}()
	faults := r.injectFaults(ctx, stop)

	ops := slices.Concat(histories...)
	result := Result{Failures: int(r.failures.Load()), Faults: faults, Elapsed: time.Since(r.began), Stale: Check(ops, w.Allowance)}
	stale, unguarded := len(result.Stale), Unguarded(r.fills)
	result.Stale = slices.DeleteFunc(result.Stale, func(s StaleRead) bool { return unguarded[Value{s.Read.Key, s.Read.Version}] })
	result.Late = stale - len(result.Stale)
	for _, op := range ops {
		if op.Write {
			result.Writes++
		}
	}
	result.Reads = len(ops) - result.Writes
	err := context.Cause(ctx)
	if last := r.lastFailure.Load(); err != nil && last != nil {
		err = fmt.Errorf("%w; the last failure was: %w", err, *last)
	}
	return result, err
}

func (r *run) newClient(server int) *redis.Client {
	options := &redis.Options{PoolSize: r.Clients, MaxRetries: -1, DialerRetries: 1, ContextTimeoutEnabled: true, ReadTimeout: time.Minute}
	options.Dialer = func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, *r.addrs[server].Load())
	}
	return redis.NewClient(options)
}

func (r *run) reset(ctx context.Context) error {
	_, err := r.DB.ExecContext(ctx, fmt.Sprintf(`DROP TABLE IF EXISTS history;
		CREATE TABLE history (id int PRIMARY KEY, version bigint NOT NULL, delay float8 NOT NULL);
		INSERT INTO history SELECT generate_series(0, %d), %d, 0`, r.Keys-1, firstVersion))
	for key := 0; key < r.Keys && err == nil; key++ {
		err = r.clients[0].Del(ctx, name(key)).Err()
	}
	return err
}

// answers waits for a new server, as a load balancer's health check does.
func answers(ctx context.Context, addr string) error {
	client := redis.NewClient(&redis.Options{Addr: addr, ReadTimeout: time.Minute})
	defer client.Close()
	return client.Ping(ctx).Err()
}

func name(key int) string { return prefix + strconv.Itoa(key) }

// injectFaults goes through the faults in shuffled rounds until the clients are done, and returns how many it caused.
func (r *run) injectFaults(ctx context.Context, stop context.CancelCauseFunc) (caused int) {
	faults := slices.Clone(r.Cuts)
	for i, server := range r.Servers {
		if server.Restart != nil {
			faults = append(faults, func() {
				addr, err := server.Restart()
				if err == nil {
					err = answers(ctx, addr)
				}
				if r.addrs[i].Store(&addr); err != nil {
					stop(fmt.Errorf("restarting server %d: %w", i, err))
				}
			})
		}
	}
	random := rand.New(rand.NewPCG(r.Seed, 0))
	for range r.faultDue {
		if len(faults) == 0 {
			continue
		}
		if caused%len(faults) == 0 {
			random.Shuffle(len(faults), func(a, b int) { faults[a], faults[b] = faults[b], faults[a] })
		}
		faults[caused%len(faults)]()
		caused++
	}
	return caused
}

func (r *run) work(ctx context.Context, random *rand.Rand) (ops []Op) {
	for ctx.Err() == nil && r.done.Load() < int64(r.Operations) {
		client, delay := r.clients[random.IntN(len(r.clients))], random.Float64()*r.MaxLoadDelay.Seconds()
		op := Op{Write: random.Float64() < r.WriteShare, Key: random.IntN(r.Keys), Start: time.Since(r.began)}
		var err error
		if op.Write {
			op.Version, err = r.write(ctx, client, op.Key, delay)
		} else {
			op.Version, err = r.read(ctx, client, op.Key)
		}
		op.End = time.Since(r.began)
		if err != nil {
			r.failed(err)
			continue
		}
		ops = append(ops, op)
		if done := r.done.Add(1); r.FaultEvery > 0 && done%int64(r.FaultEvery) == 0 {
			select {
			case r.faultDue <- struct{}{}:
			default:
			}
		}
	}
	return ops
}

func (r *run) failed(err error) {
	r.failures.Add(1)
	r.lastFailure.Store(&err)
	time.Sleep(failurePause)
}

func (r *run) write(ctx context.Context, client *redis.Client, key int, delay float64) (version int64, err error) {
	if err := r.DB.QueryRowContext(ctx, writeQuery, key, delay).Scan(&version); err != nil {
		return 0, err
	}
	return version, client.Del(ctx, name(key)).Err()
}

func (r *run) read(ctx context.Context, client *redis.Client, key int) (int64, error) {
	start := time.Since(r.began)
	version, err := client.Get(ctx, name(key)).Int64()
	if !errors.Is(err, redis.Nil) {
		return version, err
	}
	if !r.CacheAside {
		return 0, nil // every row exists, so Check takes this for stale
	}
	if err := r.DB.QueryRowContext(ctx, strings.Replace(loadQuery, ":id", "$1", 1), key).Scan(&version); err != nil {
		return 0, err
	}
	err = client.Set(ctx, name(key), version, entryTTL).Err()
	fill := Op{Key: key, Version: version, Start: start, End: time.Since(r.began)}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fills = append(r.fills, fill)
	return version, err
}
