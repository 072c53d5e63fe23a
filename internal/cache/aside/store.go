package aside

import (
	"context"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// records runs events on the proxy's own connection. An event counts, so it is not sent again after a lost reply.
type records struct {
	store.Runner
	sentText sync.Map // the nodes to which Commands has sent the script's text
}

// run sends events together, and returns their results in the same order.
func (s *records) run(events []event) []result {
	results := make([]result, len(events))
	var firsts, others []int
	for i := range events {
		if events[i].name == firstEvent {
			firsts = append(firsts, i)
		} else {
			others = append(others, i)
		}
	}
	sendFirsts := func() {
		raw := make([]byte, 0, 224*len(firsts))
		for _, i := range firsts {
			raw = appendFirstNil(raw, events[i])
		}
		s.DoEach(raw, len(firsts), func(reply []byte) { results[firsts[0]], firsts = parseFirstNil(reply), firsts[1:] })
	}
	var sent sync.WaitGroup
	if firsts != nil && others != nil {
		sent.Go(sendFirsts)
	} else if firsts != nil {
		sendFirsts()
	}
	s.Run(store.Job{
		Script: recordScript, Items: len(others),
		Key:  func(item int) []byte { return events[others[item]].key },
		Add:  func(item int, run *store.Run) { events[others[item]].addTo(run) },
		Take: func(item int, reply []byte) { results[others[item]] = parseResult(reply) },
	})
	sent.Wait()
	return results
}

// Outdate must run before the proxy itself deletes keys of cache-aside rules. Their running loads' fills are then dropped.
func Outdate(db store.DB, keys [][]byte) error {
	events := make([]event, len(keys))
	for i, key := range keys {
		events[i] = event{deletedEvent, hasRecord, key, []int64{1}}
	}
	for _, found := range (&records{Runner: store.Runner{DB: db}}).run(events) {
		// A Redis that refuses the script has refused the misses' too, so there is no record.
		if found.lost() {
			return resp.Err(found.failure)
		}
	}
	return nil
}

// Loading returns those of the keys that have a nil outstanding.
func Loading(db store.DB, keys [][]byte) (loading [][]byte, err error) {
	var commands [][]byte
	for _, key := range keys {
		commands = append(commands, resp.Command("GET", RecordOf(key)), resp.Command("PTTL", RecordOf(key)))
	}
	replies, err := db.Do(commands...)
	for i, key := range keys {
		left, _ := resp.Int(replies[2*i+1])
		if r := parseRecord(resp.Text(replies[2*i])); r.Life > 0 && max(r.NewEnd, r.OldEnd) > r.Life-left {
			loading = append(loading, key)
		}
	}
	return loading, err
}

// Wanted reports whether a second caller has missed key during its running load. client must be connected to Redis itself.
func Wanted(ctx context.Context, client redis.Cmdable, key string) bool {
	text, _ := client.Get(ctx, RecordOf([]byte(key))).Bytes()
	return parseRecord(text).Wanted
}
