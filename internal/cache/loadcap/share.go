package loadcap

import (
	_ "embed"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var (
	//go:embed share.lua
	shareLua    string
	shareScript = store.NewScript(shareLua)
)

// share is this proxy's entry in the key through which the proxies share a rule's places.
type share struct {
	redis *store.Runner
	key   []byte
	proxy string
}

// claim is what a proxy has and wants.
type claim struct {
	limit, running, queued int
	spare                  bool            // it has or wants spare places
	waited                 []time.Duration // how long each of the first in its queue has waited
}

// report returns how many of those in the queue get a place, and whether the spare places are this proxy's.
// With an error it returns what the proxy would get if it were alone.
func (s share) report(c claim) (granted int, spare bool, err error) {
	granted, spare = min(len(c.waited), max(c.limit-c.running, 0)), c.spare
	s.redis.Run(store.Job{
		Script: shareScript, Items: 1, Repeatable: true,
		Key: func(int) []byte { return s.key },
		Add: func(_ int, run *store.Run) {
			run.Key(s.key)
			run.Text(s.proxy)
			run.Int(int64(c.limit))
			run.Int(int64(c.running))
			run.Bool(c.spare)
			run.Int(int64(c.queued))
			for _, waited := range c.waited {
				run.Int(waited.Milliseconds())
			}
		},
		Take: func(_ int, reply []byte) {
			if err = resp.Err(reply); err == nil {
				fields := resp.Elements(reply)
				places, _ := resp.Int(fields[0])
				owns, _ := resp.Int(fields[1])
				granted, spare = int(places), owns == 1
			}
		},
	})
	return granted, spare, err
}
