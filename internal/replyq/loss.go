package replyq

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// The client must be silent for two of these, so that a pause of the proxy itself does not count.
	silenceTick = 50 * time.Millisecond
	// Libraries write a long pipeline in pieces of 4 kB or more. Anything shorter than this is no such piece.
	shortPipeline = 1 << 10
)

// ErrBehindLoss is the answer to a command that came together with a lost write.
var ErrBehindLoss = errors.New("an earlier command got no reply from Redis, so this one was not sent")

// Losses follows the commands that were lost with a connection to Redis.
//
// Once a write is lost, nothing that the client sent before it heard of that may run, or its pipeline
// would have a hole. Closing the client ensures that, but makes many libraries send the write again.
// So the error is kept back for a moment. A client that stays silent is waiting for it, and stays
// connected. Any other is closed after the replies to what has been read.
type Losses struct {
	q           *Queue
	routeFailed atomic.Bool // the shared route refuses further commands
	writeLost   atomic.Bool // and the client has yet to hear of it
	dispatching atomic.Bool

	// Queue.Mutex guards these.
	lostPipeline uint64
	silentTicks  int
	latest       Input // the sum of the latest pipeline's reads
}

// BeginInput starts the dispatcher's work on a read. It reports whether a command has been lost
// since the last, in which case the shared route must be replaced. It may stop the Queue.
func (l *Losses) BeginInput() (routeFailed bool) {
	l.dispatching.Store(true)
	if !l.routeFailed.Load() {
		return false
	}
	if !l.writeLost.Load() {
		l.q.Drain()
	}
	if l.writeLost.Load() {
		l.q.Stop()
		return false
	}
	l.routeFailed.Store(false)
	return true
}

// Err returns ErrBehindLoss while no command may be sent.
func (l *Losses) Err() error {
	if l.writeLost.Load() {
		return ErrBehindLoss
	}
	return nil
}

func (l *Losses) endInputLocked(input Input) {
	if l.latest.More {
		input.Commands, input.Bytes = input.Commands+l.latest.Commands, input.Bytes+l.latest.Bytes
	}
	l.latest = input
	l.dispatching.Store(false)
}

// noteLocked is told of a command that Redis did not answer.
func (l *Losses) noteLocked(lost origin) {
	l.routeFailed.Store(true)
	if lost.onlyReads {
		return
	}
	if lost.unheard {
		l.q.stopLocked() // Only a close can tell this client.
	}
	if !l.writeLost.Swap(true) {
		l.lostPipeline, l.silentTicks = lost.pipeline, 0
		l.q.Output.Pause(!l.q.Stopped())
		time.AfterFunc(silenceTick, l.checkSilence)
	}
}

// noteReplyLocked finds the losses that come as a reply: from a feature, or for a command that was split among nodes.
func (l *Losses) noteReplyLocked(reply []byte, to origin) {
	if resp.IsError(reply) && !to.scriptSent && upstream.IsLoss(reply) {
		l.noteLocked(to)
	}
}

func (l *Losses) checkSilence() {
	q := l.q
	q.Mutex.Lock()
	defer q.flushAndUnlock()
	if q.Stopped() {
		return
	}
	dispatching := l.dispatching.Load()
	l.silentTicks++
	if dispatching || q.list.head != nil {
		l.silentTicks = 0
	}
	// The lost write's pipeline must be complete, and the last that the client has begun.
	sentMore := q.pipeline != l.lostPipeline+1 || l.latest.More
	// A long one may be a piece of one that is longer still.
	mayHaveMore := l.latest.Commands > 1 && l.latest.Bytes > shortPipeline
	switch {
	case !dispatching && (sentMore || mayHaveMore):
		q.stopLocked()
	case l.silentTicks >= 2:
		l.writeLost.Store(false)
		q.Output.Pause(false)
	default:
		time.AfterFunc(silenceTick, l.checkSilence)
	}
}
