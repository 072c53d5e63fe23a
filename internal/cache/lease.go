package cache

import (
	"context"
	"crypto/rand"
	_ "embed"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// A lease lapses this soon after its holder dies, and is renewed four times as often.
const leaseTTL = time.Second

// negativeMarker is the companion's value for a missing row. A lease is "L" and a random token.
const negativeMarker = "N"

// go-redis may run any of these twice, which changes nothing.
var (
	//go:embed entry.lua
	entryLua string
	//go:embed acquire.lua
	acquireLua string
	//go:embed fill.lua
	fillLua string
	//go:embed renew.lua
	renewLua string

	acquireScript = redis.NewScript(entryLua + acquireLua)
	fillScript    = redis.NewScript(entryLua + fillLua)
	renewScript   = redis.NewScript(renewLua)
)

// lease is the right to store one key's value. Any write to the key deletes it.
type lease struct {
	rule  *rule
	keys  []string // the key and its companion
	token string
}

// What acquire.lua can find.
const (
	cached   = "cached"
	negative = "negative"
	granted  = "granted"
	leased   = "leased"
	refused  = "refused"
)

type finding struct {
	state    string
	text     string // the value, the entry's fingerprint, the holder's token, or Redis's error
	life     time.Duration
	deadline int64
}

func (r *rule) newLease(key []byte) *lease {
	return &lease{rule: r, keys: []string{string(key), companion(key)}, token: "L" + rand.Text()}
}

func (l *lease) redis() redis.UniversalClient { return l.rule.set.redis.Own(l.rule.DB) }

var errMoving = errors.New("the key's Cluster slot is being moved")

// runPaired runs a script on a key and its companions. While a Cluster moves their slot, it runs only on a node that
// has them all, which may be never. So it is sent straight to the slot's primary, and fails with errMoving at once.
func (r *rule) runPaired(script *redis.Script, keys []string, args ...any) *redis.Cmd {
	ctx, client := r.context(), r.set.redis.Own(r.DB)
	if cluster, ok := client.(*redis.ClusterClient); ok {
		if node, err := cluster.MasterForKey(ctx, keys[0]); err == nil {
			cmd := script.Run(ctx, node, keys, args...)
			if err := cmd.Err(); redis.HasErrorPrefix(err, "ASK ") || redis.HasErrorPrefix(err, "TRYAGAIN ") {
				cmd.SetErr(errMoving)
				return cmd
			} else if err == nil || errors.Is(err, redis.Nil) {
				return cmd
			}
		}
	}
	return script.Run(ctx, client, keys, args...)
}

// acquire asks for the lease on an absent key or, with refreshBelow, on an entry that has less than that to live.
func (l *lease) acquire(refreshBelow time.Duration) (finding, error) {
	withValue := refreshBelow == 0 && l.rule.valueType == command.String
	fields, err := l.rule.runPaired(acquireScript, l.keys,
		l.token, leaseTTL.Milliseconds(), refreshBelow.Milliseconds(), withValue).StringSlice()
	if errors.Is(err, errMoving) {
		return finding{state: refused, text: err.Error()}, nil
	} else if err != nil {
		return finding{}, err
	}
	life, _ := resp.ParseInt([]byte(fields[2]))
	deadline, _ := resp.ParseInt([]byte(fields[3]))
	return finding{fields[0], fields[1], time.Duration(life) * time.Millisecond, deadline}, nil
}

// load queries the source under the lease, and stores the result if the lease has lasted.
func (l *lease) load(fingerprint string) *outcome {
	r := l.rule
	stopRenewing := l.keepAlive()
	defer stopRenewing()
	out := r.query([]byte(l.keys[0]))
	if out.err != nil {
		l.release()
		return out
	}
	switch err := l.fill(fingerprint, out); {
	case errors.Is(err, errVoided):
		r.stats.voided.Inc()
	case err != nil:
		r.stats.refused.Inc()
		r.warn("Redis refused a fill", err)
		l.release()
	}
	return out
}

var errVoided = errors.New("the lease was voided")

func (l *lease) fill(fingerprint string, out *outcome) error {
	r, keys := l.rule, l.keys
	form, ttl := "string", r.entryTTL()
	switch {
	case out.missing:
		form, ttl = "missing", r.NegativeEntryTTL()
	case r.valueType != command.String:
		// Readers must never see a part of it, and Redis must not stall on the whole.
		scratch, err := r.stage([]byte(keys[0]), out.value)
		out.scratch = func() (string, error) { return scratch, err }
		defer func() {
			if !out.stored {
				r.discardSoon(scratch)
			}
		}()
		if err != nil {
			return err
		}
		form, keys = "staged", append(keys[:2:2], scratch)
	}

	r.set.storing.RLock()
	defer r.set.storing.RUnlock()
	if r.set.replaced {
		l.release()
		return errVoided
	}
	sent := time.Now()
	deadline, err := r.runPaired(fillScript, keys, l.token, fingerprint, form, ttl.Milliseconds(), out.value.Bytes).Int64()
	switch {
	case errors.Is(err, redis.Nil):
		return errVoided
	case err != nil:
		return err
	}
	out.asOf, out.stored, out.deadline = sent, !out.missing, deadline
	if out.stored && r.OnWrite == policy.Apply {
		r.set.queried.Set(r.keyID([]byte(keys[0])), out.queried)
	}
	if out.stored && r.refreshBelow > 0 {
		r.set.due.filled(r, []byte(keys[0]), ttl)
	}
	return nil
}

func (l *lease) keepAlive() (stop func()) {
	ctx, cancel := context.WithCancel(l.rule.context())
	timer := time.AfterFunc(leaseTTL/4, func() {
		for ctx.Err() == nil {
			next := time.After(leaseTTL / 4)
			// If this fails, the fill finds out whether the lease survived.
			_ = renewScript.Run(ctx, l.redis(), l.keys[1:], l.token, leaseTTL.Milliseconds()).Err()
			select {
			case <-next:
			case <-ctx.Done():
			}
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}

// release lets other proxies load at once. It also works during shutdown, and is not worth more time than the lease has left.
func (l *lease) release() {
	ctx, cancel := context.WithTimeout(context.Background(), leaseTTL)
	defer cancel()
	_ = renewScript.Run(ctx, l.redis(), l.keys[1:], l.token, 0).Err()
}
