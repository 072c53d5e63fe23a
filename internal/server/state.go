package server

// mode decides how a client's next command is handled. RESET leads back to unadmitted from every mode but replicating.
//
//	unadmitted ──▶ normal ──▶ inMulti ──▶ normal
//	                 ├──▶ multiPending ──▶ inMulti
//	                 ├──▶ subscriber ──▶ normal
//	                 └──▶ replicating
type mode uint8

const (
	unadmitted   mode = iota // Redis has neither accepted the client's login nor said that none is needed
	normal                   // features see its commands
	inMulti                  // between MULTI and EXEC
	multiPending             // like inMulti, but a busy script has kept MULTI from being sent
	subscriber               // subscribed in RESP2, where Redis refuses most commands
	replicating              // after SYNC or PSYNC, its private connection is a plain tunnel
)

// redisState is the set of things that a client has set up on its private connection. While it is not empty, losing that
// connection closes the client.
type redisState uint8

const (
	watch redisState = 1 << iota
	tracking
	subscriptions
	settings // such as CLIENT NO-EVICT and MONITOR, which only a close is sure to end
)

// replyMode is the setting of CLIENT REPLY. The proxy drops the replies itself: Redis must go on sending them, because they are
// matched to commands by counting.
type replyMode uint8

const (
	repliesOn replyMode = iota
	skipNext
	repliesOff
)

// state is what a client's commands have made of its connection.
type state struct {
	mode    mode
	onRedis redisState
	replies replyMode
}

func (s *state) inMulti() bool { return s.mode == inMulti || s.mode == multiPending }

func (s *state) has(what redisState) bool { return s.onRedis&what != 0 }

func (s *state) set(what redisState, on bool) {
	s.onRedis &^= what
	if on {
		s.onRedis |= what
	}
}

// nextIsMuted reports whether the next command's reply is dropped. It uses up a CLIENT REPLY SKIP, so call it once for each
// command.
func (s *state) nextIsMuted() bool {
	muted := s.replies != repliesOn
	if s.replies == skipNext {
		s.replies = repliesOn
	}
	return muted
}

// followSubscriptions enters or leaves the mode subscriber.
func (s *state) followSubscriptions(protocol int) {
	if s.mode == normal || s.mode == subscriber {
		s.mode = normal
		if s.has(subscriptions) && protocol == 2 {
			s.mode = subscriber
		}
	}
}
