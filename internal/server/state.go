package server

// mode decides what becomes of a client's next command.
//
//	unadmitted ──▶ normal ──▶ inMulti ──▶ normal        RESET leads from any mode but the last to unadmitted.
//	               ├──▶ multiPending ──▶ inMulti
//	               ├──▶ subscriber ──▶ normal
//	               └──▶ replicating
type mode uint8

const (
	unadmitted   mode = iota // Redis has yet to accept its credentials, or its lack of them
	normal                   // features see its commands
	inMulti                  // between MULTI and EXEC
	multiPending             // the same, but Redis was too busy to be sent MULTI
	subscriber               // subscribed in RESP2, where Redis refuses most commands
	replicating              // after SYNC or PSYNC, its private connection is a plain tunnel
)

// redisState is a set of things that a client has set up on its private connection. The client is closed if it loses one.
type redisState uint8

const (
	watch redisState = 1 << iota
	tracking
	subscriptions
	settings // such as CLIENT NO-EVICT and MONITOR, which only a close is sure to end
)

// replyMode follows CLIENT REPLY. Redis itself goes on answering, because replies are matched to commands by counting.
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

// nextIsMuted reports whether the next command's reply is dropped.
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
