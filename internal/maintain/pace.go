package maintain

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// maxBurst is the most keys that one batch_query takes.
const maxBurst = 256

// pacer limits work to rate keys a second. It releases them in bursts of a tenth of a second's worth, so that one batch query can
// answer a burst.
type pacer struct {
	rate  int
	next  time.Time
	turns map[string]chan struct{} // by source
}

// newPacer returns a pacer whose single-key queries use at most max_concurrent/divisor of each source's turns.
func (k Keys) newPacer(rate, divisor int) *pacer {
	p := &pacer{rate: rate, turns: map[string]chan struct{}{}}
	for name, source := range k.config.Sources {
		p.turns[name] = make(chan struct{}, max(source.MaxConcurrent/divisor, 1))
	}
	return p
}

func (p *pacer) burst() int { return min(max(p.rate/10, 1), maxBurst) }

// each runs work on every job, and reports the results that have an outcome.
func (p *pacer) each(ctx context.Context, jobs []*job, work func(*job), report func(Result)) error {
	for burst := range slices.Chunk(jobs, p.burst()) {
		if err := sleepUntil(ctx, p.next); err != nil {
			return err
		}
		p.next = time.Now().Add(time.Duration(len(burst)) * time.Second / time.Duration(p.rate))
		var group sync.WaitGroup
		for _, j := range burst {
			group.Go(func() {
				// Single queries wait here, so that they leave most of the source's turns to readers.
				if j.rule != nil && j.rule.Load.BatchQuery == nil {
					turns := p.turns[j.rule.Load.Source.Name]
					turns <- struct{}{}
					defer func() { <-turns }()
				}
				if ctx.Err() == nil {
					work(j)
				}
			})
		}
		if group.Wait(); ctx.Err() != nil {
			return ctx.Err()
		}
		for _, j := range burst {
			if j.Outcome != "" {
				report(j.Result)
			}
		}
	}
	return nil
}

// job is the work on one key, and its result so far.
type job struct {
	Result
	rule *policy.Rule // nil unless the key is read-through

	// For an audit.
	entry   Entry
	answers int // how many different answers the source has given in a row
	recheck time.Time
}

func (j *job) fail(err error) { j.Outcome, j.Err = Failed, err }

func sleepUntil(ctx context.Context, moment time.Time) error {
	wake.Sleep(ctx, time.Until(moment))
	return ctx.Err()
}
