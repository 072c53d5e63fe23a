package readthrough

import (
	"bytes"
	"context"
	_ "embed"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

const (
	// stagePart is how many fields or members one command adds, which keeps Redis busy for about a millisecond.
	stagePart = 1000
	// scratchTTL removes the scratch keys of a proxy that has died.
	scratchTTL = 30 * time.Second
)

var (
	//go:embed each.lua
	eachLua string
	//go:embed acquire.lua
	acquireLua string
	//go:embed fill.lua
	fillLua string
	//go:embed renew.lua
	renewLua string
	//go:embed negative.lua
	negativeLua string
	//go:embed stage.lua
	stageLua string

	acquireScript = store.NewScript(eachLua + acquireLua)
	fillScript    = store.NewScript(eachLua + fillLua)
	renewScript   = store.NewScript(renewLua)
	stageScript   = store.NewScript(stageLua)
)

// RedisStore is the Store of a running proxy. A key's companion holds "L" and a token for a lease, or "N" for a missing row.
type RedisStore struct {
	db        store.Runner
	valueType command.Type
}

// NewRedisStore returns the Store for values of one type.
func NewRedisStore(db store.DB, valueType command.Type) *RedisStore {
	return &RedisStore{db: store.Runner{DB: db}, valueType: valueType}
}

func each[From, To any](all []From, convert func(From) To) []To {
	converted := make([]To, len(all))
	for i, one := range all {
		converted[i] = convert(one)
	}
	return converted
}

// Node implements Store.
func (s *RedisStore) Node(key []byte) string { return s.db.Redis.PrimaryOf(key) }

// Peek implements Store. After a failure it finds nothing, and the Acquire that follows reports the cause.
func (s *RedisStore) Peek(_ context.Context, keys ...[]byte) []Finding {
	var replies [][]byte
	s.askCompanions(keys, []string{"GET", "PTTL"}, func(reply []byte) { replies = append(replies, bytes.Clone(reply)) })
	found := make([]Finding, len(keys))
	for i := range found {
		holder, life := replies[2*i], replies[2*i+1]
		if token, leased := bytes.CutPrefix(resp.Text(holder), []byte("L")); leased && resp.Err(holder, life) == nil {
			millis, _ := resp.Int(life)
			found[i] = Finding{State: Leased, Text: string(token), Life: time.Duration(millis) * time.Millisecond}
		}
	}
	return found
}

// Negatives implements Store. After a failure it finds none.
func (s *RedisStore) Negatives(_ context.Context, keys ...[]byte) []bool {
	found := make([]bool, 0, len(keys))
	s.askCompanions(keys, []string{"GET"}, func(reply []byte) { found = append(found, string(resp.Text(reply)) == "N") })
	return found
}

// askCompanions sends each of the verbs for each key's companion, and passes the replies to take in that order.
func (s *RedisStore) askCompanions(keys [][]byte, verbs []string, take func(reply []byte)) {
	raw := make([]byte, 0, 64*len(keys)*len(verbs))
	for _, key := range keys {
		companion := store.Companion(key)
		for _, verb := range verbs {
			raw = resp.AppendCommand(raw, verb, companion)
		}
	}
	s.db.Redis.DoEach(s.db.Redis.OwnIdentity(s.db.Number, 2), raw, len(keys)*len(verbs), take)
}

// Acquire implements Store.
func (s *RedisStore) Acquire(_ context.Context, refreshBelow time.Duration, leases ...Lease) []Finding {
	found, withValue := make([]Finding, len(leases)), "0"
	if s.valueType == command.String {
		withValue = "1"
	}
	s.db.Run(store.Job{
		Script: acquireScript, Repeatable: true, Items: len(leases),
		Shared: []string{resp.Millis(leaseTTL), resp.Millis(refreshBelow), withValue},
		Key:    func(i int) []byte { return leases[i].Key },
		Add:    func(i int, run *store.Run) { addLease(run, leases[i]) },
		Take:   func(i int, reply []byte) { found[i] = parseFinding(reply) },
	})
	return found
}

func addLease(run *store.Run, l Lease) {
	run.Key(l.Key)
	run.KeyNamed(store.Companion(l.Key))
	run.Text("L" + l.Token)
}

func parseFinding(reply []byte) Finding {
	switch {
	case reply[0] == ':':
		return Finding{State: Granted}
	case store.IsMoving(reply):
		return Finding{State: Refused, Text: "the key's Cluster slot is being moved"}
	case resp.IsError(reply):
		return Finding{Err: resp.Err(reply)}
	}
	fields := resp.Elements(reply)
	life, _ := resp.Int(fields[2])
	deadline, _ := resp.Int(fields[3])
	return Finding{State: State(resp.Text(fields[0])), Text: string(resp.Text(fields[1])), Life: time.Duration(life) * time.Millisecond, Deadline: deadline}
}

// Fill implements Store.
func (s *RedisStore) Fill(_ context.Context, fills ...Fill) []Filled {
	filled := make([]Filled, len(fills))
	s.db.Run(store.Job{
		Script: fillScript, Repeatable: true, Items: len(fills),
		Key: func(i int) []byte { return fills[i].Key },
		Add: func(i int, run *store.Run) { s.addFill(run, &fills[i]) },
		Take: func(i int, reply []byte) {
			filled[i] = Filled{Err: resp.Err(reply), Voided: resp.IsNull(reply)}
			filled[i].Deadline, _ = resp.Int(reply)
		},
	})
	return filled
}

func (s *RedisStore) addFill(run *store.Run, f *Fill) {
	addLease(run, f.Lease)
	run.Text(f.Fingerprint)
	run.Int(f.Life.Milliseconds())
	switch {
	case f.Missing:
		run.Text("missing")
	case f.Scratch != "":
		run.Text("RENAME")
		run.KeyNamed(f.Scratch)
	case s.valueType == command.String:
		run.Text("SET")
		run.Bytes(f.Value)
	default:
		verb, words := s.write(backend.Value{Fields: f.Fields, Members: f.Members})
		run.Text(verb)
		run.Int(int64(len(words)))
		run.Bytes(words...)
	}
}

// write returns the command that stores a value, and its arguments behind the key.
func (s *RedisStore) write(value backend.Value) (verb string, words [][]byte) {
	switch s.valueType {
	case command.Hash:
		words = make([][]byte, 0, 2*len(value.Fields))
		for _, f := range value.Fields {
			words = append(words, []byte(f.Name), f.Value)
		}
		return "HSET", words
	case command.SortedSet:
		words = make([][]byte, 0, 2*len(value.Members))
		for _, m := range value.Members {
			words = append(words, strconv.AppendFloat(nil, m.Score, 'g', -1, 64), []byte(m.Name))
		}
		return "ZADD", words
	default:
		return "SET", [][]byte{value.Bytes}
	}
}

// Renew implements Store. If it fails, the fill finds out whether the lease has survived.
func (s *RedisStore) Renew(_ context.Context, life time.Duration, leases ...Lease) {
	s.db.Run(store.Job{
		Script: renewScript, Repeatable: true, Items: len(leases), Shared: []string{resp.Millis(life)},
		Key: func(i int) []byte { return leases[i].Key },
		Add: func(i int, run *store.Run) {
			run.KeyNamed(store.Companion(leases[i].Key))
			run.Text("L" + leases[i].Token)
		},
		Take: func(int, []byte) {},
	})
}

// Drop implements Store.
func (s *RedisStore) Drop(_ context.Context, keys ...[]byte) error {
	_, err := s.db.Do(store.Unlink(keys...)...)
	return err
}

// DropNegatives implements Store.
func (s *RedisStore) DropNegatives(_ context.Context, keys ...[]byte) ([]bool, error) {
	replies, err := s.db.Do(each(keys, func(key []byte) []byte { return resp.Command("EVAL", negativeLua, "1", store.Companion(key)) })...)
	return each(replies, func(reply []byte) bool { return string(resp.Text(reply)) == "1" }), err
}

// Stage implements Store. It writes part by part, so that Redis does not stall on a large value.
func (s *RedisStore) Stage(_ context.Context, key []byte, token string, value backend.Value) (scratch string, err error) {
	scratch = command.Companion("stage:"+token, key)
	verb, words := s.write(value)
	first := "1"
	for part := range slices.Chunk(words, 2*stagePart) {
		s.db.Run(store.Job{
			Script: stageScript, Items: 1, Shared: []string{resp.Millis(scratchTTL), first, verb},
			Key: func(int) []byte { return key },
			Add: func(_ int, run *store.Run) {
				run.KeyNamed(scratch)
				run.Bytes(part...)
			},
			Take: func(_ int, reply []byte) { err = resp.Err(reply) },
		})
		if first = "0"; err != nil {
			return scratch, fmt.Errorf("cannot put the loaded value into Redis: %w", err)
		}
	}
	return scratch, nil
}

// Discard implements Store. Unlike expiry, UNLINK frees a large value without stalling Redis.
func (s *RedisStore) Discard(ctx context.Context, scratch string) { s.db.Client().Unlink(ctx, scratch) }
