package feature

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/wake"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Round does a Routine's work once, for the configuration in force, and returns the pause before the next round.
// Its context ends when the Routine is closed.
type Round func(ctx context.Context, cfg *policy.Config) (pause time.Duration)

// Routine is a Service that repeats some work in the background: at the start, after each reload, and after each pause.
// Its rounds never overlap, and reloads during one round cause a single further round.
type Routine struct {
	round  Round
	tasks  *Tasks
	start  sync.Once
	due    chan struct{}
	config atomic.Pointer[policy.Config]
}

// NewRoutine returns a Routine that begins at its first Configure.
func NewRoutine(round Round) *Routine {
	return &Routine{round: round, tasks: NewTasks(), due: make(chan struct{}, 1)}
}

// Configure implements Service.
func (r *Routine) Configure(cfg *policy.Config, _ *source.Set) {
	r.config.Store(cfg)
	r.Wake()
	r.start.Do(func() { r.tasks.Go(r.run) })
}

// Wake cuts the current or the next pause short.
func (r *Routine) Wake() { wake.Signal(r.due) }

// Close implements Service. No round runs after it has returned.
func (r *Routine) Close() { r.tasks.Close() }

func (r *Routine) run() {
	ctx := r.tasks.Context()
	// The first pause is never waited out, since Configure has already called Wake.
	for pause := time.Hour; wake.SleepUnless(ctx, pause, r.due); {
		pause = r.round(ctx, r.config.Load())
	}
}
