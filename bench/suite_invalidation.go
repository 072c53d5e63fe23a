package main

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/test/history"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

const historyClients, historyKeys, historyWrites = 32, 16, 0.02

func invalidationSuite(l *lab) {
	l.describe("In a history, %d clients work on %d keys, and %g%% of the operations commit and then delete. A read is stale if it misses a write that was acknowledged "+
		"before it began. A fault kills a proxy, or cuts the connections to Redis or PostgreSQL. From commit to fresh read, the rule has `invalidate_on: auto`, "+
		"nobody sends a DEL, and the key is read every millisecond.", historyClients, historyKeys, 100*historyWrites)
	l.workload("history, cache-aside on plain Redis", func(l *lab) error { return checkHistory(l, noRule) })
	l.workload("history, recomputable on three proxies", func(l *lab) error { return checkHistory(l, recomputable) })
	l.workload("history, read-through on three proxies", func(l *lab) error { return checkHistory(l, readThrough) })
	l.workload("commit to fresh read, PostgreSQL", func(l *lab) error { return freshness(l, l.startPostgres) })
	l.workload("commit to fresh read, MariaDB", func(l *lab) error {
		return freshness(l, func(connections int, table items) (database, error) {
			return l.startMariaDB(connections, table, testenv.BinlogArgs...)
		})
	})
}

func checkHistory(l *lab, kind ruleKind) error {
	result, err := runHistory(l, kind)
	if err != nil {
		return err
	}
	stale := float64(len(result.Stale))
	l.row("Workload | Reads | Writes | Faults | Errors | Stale reads | Further stale reads, of fills that took over 100 ms or overlapped one | Time",
		l.name, count(float64(result.Reads)), count(float64(result.Writes)), count(float64(result.Faults)),
		count(float64(result.Failures)), count(stale), count(float64(result.Late)), seconds(result.Elapsed.Seconds()))
	if kind == noRule {
		return nil
	}
	if l.exactly("stale reads", once(stale), 0); stale > 0 {
		return errors.New(result.Stale[0].String())
	}
	return nil
}

// runHistory uses Redis directly for noRule, and otherwise three proxies with faults.
func runHistory(l *lab, kind ruleKind) (history.Result, error) {
	db, err := l.startPostgres(historyClients+1, items{})
	if err != nil {
		return history.Result{}, err
	}
	redis, err := l.startRedis()
	if err != nil {
		return history.Result{}, err
	}
	operations := sized(l, 1_000_000, 5000)
	w := history.Workload{
		DB: db.DB, CacheAside: kind != readThrough, Seed: 1, Operations: operations, Clients: historyClients, Keys: historyKeys,
		WriteShare: historyWrites, MaxLoadDelay: 2 * time.Millisecond,
	}
	if kind == noRule {
		w.Servers = []history.Server{{Addr: redis.Addr}}
		return w.Run(l.ctx)
	}

	config := inFrontOf(redis.Addr) + patientSource(db.URL+"&application_name=cacheproxy") + "rules:\n" + history.Rule("db")
	if kind == recomputable {
		config = inFrontOf(redis.Addr) + "rules:\n" + history.AsideRule
	}
	proxies, err := l.startProxies(3, config)
	if err != nil {
		return history.Result{}, err
	}
	for _, p := range proxies {
		w.Servers = append(w.Servers, history.Server{Addr: p.addr, Restart: func() (_ string, err error) {
			p.kill()
			if p, err = l.startProxy(config); err != nil {
				return "", err
			}
			return p.addr, nil
		}})
	}
	var cutErr error
	w.FaultEvery, w.Cuts = operations/sized(l, 50, 6), []func(){
		func() {
			cutErr = errors.Join(cutErr, redis.Client().ClientKillByFilter(l.ctx, "TYPE", "normal").Err(),
				redis.Client().ClientKillByFilter(l.ctx, "TYPE", "pubsub").Err())
		},
		func() {
			_, err := db.DB.ExecContext(l.ctx, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'cacheproxy'")
			cutErr = errors.Join(cutErr, err)
		},
	}
	result, err := w.Run(l.ctx)
	return result, errors.Join(err, cutErr)
}
