package replyq

// maxBacklog is how far a client may be behind with its messages before further ones are left in Redis.
const maxBacklog = 1 << 20

// Pushes adds the frames that answer no command, such as pub/sub messages, to the replies. Any goroutine may use it.
type Pushes struct {
	q *Queue

	// Queue.Mutex guards these.
	behind   *Call         // the last call that Redis answered, if it is still queued
	backlog  int           // at most so many bytes in the Output are pushes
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

// Backlog returns nil if more frames are welcome, and else a channel that is closed when they may be.
func (p *Pushes) Backlog() <-chan struct{} {
	q := p.q
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	// The limit is lifted while the dispatcher works. It may need a reply from behind the messages,
	// and the client may read nothing until its whole pipeline is taken, which would be a deadlock.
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
