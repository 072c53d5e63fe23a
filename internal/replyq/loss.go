package replyq

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// A client counts as silent after two silenceTicks. Counting ticks, and not reading the clock, keeps a pause of the proxy
	// itself from passing for silence.
	silenceTick = 50 * time.Millisecond
	// Libraries write a long pipeline in pieces of 4 kB or more, so input of at most shortPipeline bytes is a whole pipeline.
	shortPipeline = 1 << 10
)

// ErrBehindLoss is the answer to a command that was pipelined behind a lost write.
var ErrBehindLoss = errors.New("an earlier command got no reply from Redis, so this one was not sent")

// Losses decides what happens to a client after one of its commands was lost with a connection to Redis.
//
// The writes that have run must be a prefix of those that were sent. So after a lost write, no command may run that the client
// sent before it read the error. Closing the client would ensure that, but many libraries then send the write again. So the
// error is held back for two silenceTicks. A client that sends nothing in that time is waiting for the error, and stays
// connected. Any other client is closed, after the replies to the commands that have been read. A lost read closes no client.
type Losses struct {
	q           *Queue
	routeFailed atomic.Bool // the shared route refuses further commands
	writeLost   atomic.Bool // a write was lost, and its error has not been released to the client
	dispatching atomic.Bool // the dispatcher is between BeginInput and Queue.EndInput

	// Queue.Mutex guards these.
	lostPipeline uint64
	silentTicks  int
	latest       Input // the sum of the latest pipeline's reads
}

// BeginInput starts the dispatcher's work on a read. It reports whether a command has been lost since the previous read, in
// which case the caller must replace the shared route. It stops the Queue if the client has sent this input without waiting for
// the error of a lost write.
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

// noteLocked records a command that Redis did not answer.
func (l *Losses) noteLocked(lost origin) {
	l.routeFailed.Store(true)
	if lost.onlyReads {
		return
	}
	if lost.unheard {
		l.q.stopLocked() // The client has turned its replies off, so only a close can tell it of the loss.
	}
	if !l.writeLost.Swap(true) {
		l.lostPipeline, l.silentTicks = lost.pipeline, 0
		l.q.Output.Pause(!l.q.Stopped())
		time.AfterFunc(silenceTick, l.checkSilence)
	}
}

// noteReplyLocked detects a loss that is reported as an error reply and not through Call.Fail. Features report losses that way,
// and so does a command that was split among a Cluster's nodes.
func (l *Losses) noteReplyLocked(reply []byte, to origin) {
	if resp.IsError(reply) && !to.scriptSent && upstream.IsLoss(reply) {
		l.noteLocked(to)
	}
}

// checkSilence runs at each silenceTick after a lost write. It releases the error, closes the client, or waits another tick.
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
	// The client may stay only if the lost write's pipeline is complete, and no later pipeline has begun.
	sentMore := q.pipeline != l.lostPipeline+1 || l.latest.More
	// A long pipeline may be only the first piece of what the client is writing.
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
