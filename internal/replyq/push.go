package replyq

// maxBacklog is how many bytes of messages a client may leave unread before the proxy stops reading more from Redis.
const maxBacklog = 1 << 20

// Pushes adds the frames that answer no command, such as pub/sub messages, to the replies. Any goroutine may use it.
type Pushes struct {
	q *Queue

	// Queue.Mutex guards these.
	behind   *Call         // the last call that Redis answered, if it is still queued
	backlog  int           // an upper bound on the bytes of pushes in the Output
	caughtUp chan struct{} // closed when the client has read most of them
}

// Add puts frame right behind Redis's latest reply, since an invalidation must not overtake the value that it cancels.
func (p *Pushes) Add(frame []byte) {
	q := p.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	p.backlog += len(frame)
	if p.behind == nil || q.phase.Load() == killed {
		q.outPipeline = noPipeline
		q.Output.Append(frame)
		return
	}
	p.behind.pushes = append(p.behind.pushes, frame...)
	q.account.parked += len(frame)
}

// Backlog returns nil if the client can take more frames. Otherwise it returns a channel that is closed when it is worth asking
// again.
func (p *Pushes) Backlog() <-chan struct{} {
	q := p.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	// The limit is lifted while the dispatcher works, to avoid a deadlock: the dispatcher may need a reply that lies behind the
	// messages, and the client may read nothing until the dispatcher has taken its whole pipeline.
	if !p.backloggedLocked() || q.Losses.dispatching.Load() || q.Stopped() {
		return nil
	}
	if p.caughtUp == nil {
		p.caughtUp = make(chan struct{})
	}
	return p.caughtUp
}

// Backlogged reports whether the client is too far behind to be sent more.
func (p *Pushes) Backlogged() bool {
	p.q.Mutex.Lock()
	defer p.q.Mutex.Unlock()
	return p.backloggedLocked()
}

func (p *Pushes) backloggedLocked() bool {
	p.backlog = min(p.backlog, p.q.Output.Len())
	return p.backlog >= maxBacklog
}

func (p *Pushes) wakeLocked() {
	if p.caughtUp != nil && p.q.Output.Len() < maxBacklog/2 {
		close(p.caughtUp)
		p.caughtUp = nil
	}
}
