package source

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// batchTime is how long a batch should take in the database. A query that needs more than half of that for one key is not batched.
	batchTime = 16 * time.Millisecond
	// A batch is given up after a sixteenth of the timeout, and no sooner than minBatchPatience. It then has a slow key,
	// and its keys are loaded alone so that the others need not wait for that one.
	minBatchPatience = 100 * time.Millisecond
	// batchRoundTrips are added to that limit, since a connection's first batch checks whether the query is fit for batches.
	batchRoundTrips = 16
)

// sqlLoader runs a rule's query: for one key, or for many if the connection is a [backend.Batcher].
type sqlLoader struct {
	*source
	load   *policy.Load
	params []string // of its query

	mu sync.Mutex
	// These are decaying sums over recent queries: each query counts a quarter less than the one after it.
	seconds, keys float64
}

// room returns how many keys the database has lately answered in batchTime. Until that is known, each key goes alone.
func (l *sqlLoader) room() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.keys == 0 {
		return 1
	}
	return int(max(1, min(batchTime.Seconds()*l.keys/l.seconds, maxBatchKeys)))
}

// timeKeys notes a query that has just ended. The network's round trip is subtracted, since a batch pays it only once.
func (l *sqlLoader) timeKeys(keys int, began time.Time) {
	took := max(time.Microsecond, time.Since(began)-l.pool.distance())
	l.mu.Lock()
	defer l.mu.Unlock()
	l.seconds, l.keys = l.seconds*3/4+took.Seconds(), l.keys*3/4+float64(keys)
}

func (l *sqlLoader) Load(ctx context.Context, req backend.Request) (backend.Value, error) {
	s, err := bind(l.load.Query, l.params, req)
	if err != nil {
		return backend.Value{}, err
	}
	var rows *result
	err = l.pool.use(ctx, func(ctx context.Context, conn backend.Conn) error {
		if _, batches := conn.(backend.Batcher); batches {
			defer l.timeKeys(1, time.Now())
		}
		l.shared.queries.Add(1)
		rows = newResult(l.load.As)
		return conn.Query(ctx, s, rows)
	})
	if err != nil {
		return backend.Value{}, err
	}
	return rows.value()
}

func (l *sqlLoader) loadBatch(ctx context.Context, loads []pending) (answers []answer, err error) {
	statements, rows, sinks := make([]backend.Statement, len(loads)), make([]keyRows, len(loads)), make([]backend.RowSink, len(loads))
	for i, load := range loads {
		if statements[i], err = bind(l.load.Query, l.params, load.Request); err != nil {
			return nil, err
		}
	}
	err = l.pool.use(ctx, func(ctx context.Context, conn backend.Conn) error {
		batcher, batches := conn.(backend.Batcher)
		if !batches {
			return backend.ErrNoBatch
		}
		for i := range rows {
			rows[i], sinks[i] = keyRows{result: *newResult(l.load.As)}, &rows[i]
		}
		patient, cancel := context.WithTimeout(ctx, max(l.settings.Timeout/16, minBatchPatience)+batchRoundTrips*l.pool.distance())
		defer cancel()
		began := time.Now()
		err := batcher.QueryBatch(patient, statements, sinks)
		if errors.Is(err, backend.ErrNoBatch) {
			return err
		}
		l.shared.queries.Add(1)
		if err != nil && hasEnded(patient) {
			l.timeKeys(1, began)
			return interruption{backend.Reject(err)} // Reject keeps the pool from running the batch again.
		}
		l.timeKeys(len(loads), began)
		return err
	})
	if err != nil {
		return nil, err
	}
	answers = make([]answer, len(loads))
	for i := range rows {
		if answers[i].err = rows[i].err; answers[i].err == nil {
			answers[i].value, answers[i].err = rows[i].value()
		}
	}
	return answers, nil
}

// keyRows is one key's result in a batch. If its rows do not fit the rule's shape, it keeps the error, which would otherwise end the batch.
type keyRows struct {
	result
	err error
}

func (r *keyRows) AddRow(cells []backend.Cell) error {
	if r.err == nil {
		r.err = r.result.AddRow(cells)
	}
	return nil
}
