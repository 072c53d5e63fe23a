// Package stock adds counters that never oversell, remember orders, and pass each sale on to SQL.
package stock

import (
	_ "embed"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/rollback"
	"github.com/cacheproxy/cacheproxy/internal/script"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

var (
	//go:embed take.lua
	takeLua string
	//go:embed sale.lua
	saleLua string
	//go:embed take_order.lua
	takeOrderLua string
	//go:embed return.lua
	returnLua string
	//go:embed orders.lua
	ordersLua string

	taking      = script.New("stock.take", "DECRBY", "GET DECRBY", takeLua)
	takingOrder = newSaleScript("stock.order", "HRANDFIELD", takeOrderLua)
	returning   = newSaleScript("stock.return", "", returnLua)
)

func newSaleScript(name, calls, body string) *script.Action {
	return script.New(name, "DECRBY", "TIME GET PEXPIRETIME DECRBY HGET HSET HDEL XLEN XADD "+calls, script.Commit, script.Clock, ordersLua, saleLua, body)
}

// Needs returns the commands that a stock rule needs of Redis.
func Needs(settings *policy.Stock) []string {
	needs := append(script.Calls(taking, takingOrder, returning, trimming, migrating), "SCAN", "SET")
	if settings.Record != nil {
		needs = append(needs, script.Calls(batching)...)
	}
	return needs
}

// Stock is the feature. It holds the background work, which outlives a change of rules.
type Stock struct {
	redis   *upstream.Redis
	log     *slog.Logger
	runner  *script.Runner
	tasks   *feature.Tasks
	orders  *orderSweeper
	metrics func(rule string, records bool) ruleMetrics
	writer  *writer
	takes   *withdrawer
	// watch starts the Watch at the first take. Stock needs no rule, and a proxy that only relays must write nothing to Redis.
	watch func() *rollback.Watch
	rules atomic.Pointer[script.Rules[rule]]
}

type rule struct {
	*Stock
	name     string
	remember time.Duration
	recorder *source.Recorder // nil if sales are not recorded
	lease    string           // how long a writer's lease lasts, in milliseconds
	stats    ruleMetrics
}

// New returns the feature with no rules.
func New(env feature.Env) *Stock {
	s := &Stock{redis: env.Redis, log: env.Log, runner: script.NewRunner(env), tasks: feature.NewTasks()}
	s.orders, s.writer, s.takes = &orderSweeper{Stock: s}, newWriter(s), &withdrawer{Stock: s}
	s.metrics = newMetrics(env.Metrics, s.writer.backlog, s.takes.count)
	s.watch = sync.OnceValue(func() *rollback.Watch {
		return rollback.Start(env, s.tasks, s.rules.Load().Config.Redis.DB, rollback.Pinned, s.takes)
	})
	return s
}

// Configure implements feature.Service.
func (s *Stock) Configure(cfg *policy.Config, sources *source.Set) {
	build := func(settings *policy.Rule) *rule {
		r := &rule{Stock: s, name: settings.Name, remember: settings.Stock.RememberIDs}
		if record := settings.Record(); record != nil {
			r.recorder, r.lease = sources.Recorder(settings), resp.Millis(batchTime+record.Source.Timeout)
		}
		r.stats = s.metrics(r.name, r.recorder != nil)
		return r
	}
	s.rules.Store(script.NewRules(cfg, policy.Stocking, build, build(&policy.Rule{Stock: &policy.DefaultStock})))
	for _, settings := range cfg.Rules {
		if settings.Record() != nil {
			s.writer.start()
		}
		if settings.Kind == policy.Stocking {
			s.orders.watch(settings.DB)
		}
	}
}

// Close implements feature.Service. Sales that have not reached SQL stay in Redis for another proxy.
func (s *Stock) Close() { s.tasks.Close() }

var commands = []script.Command[rule]{
	{Name: "stock.take", MinArgs: 3, MaxArgs: 5, Run: (*rule).take},
	{Name: "stock.return", MinArgs: 4, MaxArgs: 4, Run: (*rule).returnOrder},
}

// Handle implements feature.Feature.
func (s *Stock) Handle(c feature.Client, cmd *feature.Command) bool {
	return cmd.Spec.Name == "" && s.rules.Load().Handle(c, cmd, commands)
}

func (r *rule) take(c feature.Client, args [][]byte) error {
	if _, err := script.Number("units", args[2], 1, script.MaxExact); err != nil {
		return err
	}
	var order string
	if len(args) > 3 {
		var err error
		if order, err = orderIn(args[3:]); err != nil {
			return err
		}
	}
	r.watch().Meet(args[1])
	identity, units, sent := c.Identity(), string(args[2]), r.takes.Latest()
	at := stockKey{identity.DB, string(args[1])}
	if r.takes.isPending(at) {
		return resp.Err(errWithdrawn)
	}
	lapses := time.Now().Add(r.remember)
	conclude := func(reply []byte) []byte {
		if reply[0] == '*' {
			return r.concludeRepeat(reply, at, order, units)
		}
		if isSale(reply) {
			left, _ := resp.Int(reply)
			r.takes.note(at, soldUnits{order, left, lapses}, sent)
		}
		return r.conclude(reply, identity.Protocol, r.stats.taken)
	}
	if order == "" && r.recorder == nil {
		r.runner.Send(c, taking.Eval([]string{at.key}, units), conclude)
		return nil
	}
	return r.sendSale(c, takingOrder, at, conclude, order, units, resp.Millis(r.remember))
}

func (r *rule) returnOrder(c feature.Client, args [][]byte) error {
	order, err := orderIn(args[2:])
	if err != nil {
		return err
	}
	identity := c.Identity()
	conclude := func(reply []byte) []byte { return r.conclude(reply, identity.Protocol, r.stats.returns) }
	return r.sendSale(c, returning, stockKey{identity.DB, string(args[1])}, conclude, order)
}

var errNoOrder = errors.New("the ID is empty: give a value that no other order uses")

func orderIn(option [][]byte) (order string, err error) {
	switch {
	case len(option) != 2 || !resp.Is(option[0], "id"):
		return "", script.ErrSyntax
	case len(option[1]) == 0:
		return "", errNoOrder
	}
	return string(option[1]), nil
}

// sendSale runs a script that may remember an order and record a sale.
func (r *rule) sendSale(c feature.Client, action *script.Action, at stockKey, conclude func(reply []byte) []byte, order string, more ...string) error {
	key, event := []byte(at.key), ""
	if err := r.orders.migrateBefore(at, order); err != nil {
		return err
	}
	if r.recorder != nil {
		event = uuid.Must(uuid.NewV7()).String()
	}
	keys := []string{at.key, command.Companion(ordersKind, key), command.Companion(salesKind, key)}
	request := action.Eval(keys, append([]string{order, event, oldOrderKey(at.key, order)}, more...)...)
	r.runner.Send(c, request, func(reply []byte) []byte {
		if r.recorder != nil && (isSale(reply) || resp.IsOwnError(reply)) {
			r.writer.notify(queue{at, fresh})
		}
		if order != "" && !resp.IsError(reply) {
			r.orders.watch(at.db) // The key may be under no rule.
		}
		return conclude(reply)
	})
	return nil
}

func isSale(reply []byte) bool { return reply[0] == ':' }

var (
	errUnset      = resp.Errorf("the stock is not set: SET the key to the units for sale")
	errWithdrawn  = resp.Errorf("the stock was withdrawn because Redis lost sales of it: SET the key to the units that are really left")
	errReturned   = resp.Errorf("the order with this ID was returned, and holds no units: give a new purchase a new ID")
	errNotInteger = []byte("-ERR value is not an integer or out of range\r\n")
)

// conclude turns a script's reply into the client's. It increments sales if units were taken or returned.
func (r *rule) conclude(reply []byte, protocol int, sales prometheus.Counter) []byte {
	switch {
	case isSale(reply):
		sales.Inc()
		return reply
	case resp.IsError(reply):
		return reply
	case resp.IsNull(reply):
		return errUnset
	case isWithdrawn(reply):
		return errWithdrawn
	case reply[0] != '*': // The script has returned the key's value, which is too low or no number.
		if left, ok := resp.Int(reply); !ok || left > script.MaxExact || left < -script.MaxExact {
			return errNotInteger
		}
		r.stats.short.Inc()
	}
	return resp.Null(protocol)
}

// concludeRepeat answers a take whose ID is known. It is a retry only if the order still holds the units that it asks for.
func (r *rule) concludeRepeat(reply []byte, at stockKey, order, units string) []byte {
	parts := resp.Elements(reply)
	firstAnswer, held, deadline := parts[0], string(resp.Text(parts[1])), parts[2]
	switch held {
	case units:
		left, _ := resp.Int(firstAnswer)
		lapses, _ := resp.Int(deadline)
		r.takes.noteRetry(at, soldUnits{order, left, time.UnixMilli(lapses)})
		r.stats.repeated.Inc()
		return firstAnswer
	case "0":
		return errReturned
	default:
		return resp.Errorf("the order with this ID took %s, not %s: give a new purchase a new ID", held, units)
	}
}
