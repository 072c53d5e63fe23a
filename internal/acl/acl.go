// Package acl asks Redis what a user may do, and remembers the answers.
package acl

import (
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
)

const (
	// A remembered answer only chooses how a command is sent. It gives no access, since Redis checks the command itself.
	answerLife = 5 * time.Second
	// unknownLife is short, so that a brief failure of Redis has no lasting effect.
	unknownLife = 100 * time.Millisecond
	// maxAnswers bounds the memory, which is emptied when it is full.
	maxAnswers = 10_000
)

// Answer is what Redis has said of a user's rights.
type Answer uint8

// The answers. Unknown means that Redis could not be asked.
const (
	Unknown Answer = iota
	Allowed
	Denied
)

// Checker asks one Redis. Any goroutine may use it.
type Checker struct {
	redis *upstream.Redis

	mu      sync.Mutex
	answers map[question]remembered
}

// question includes the database, because Valkey can give a user different rights in each.
type question struct {
	user  string
	db    int
	topic string
}

type remembered struct {
	answer Answer
	until  time.Time
}

// New returns a Checker that remembers nothing yet.
func New(redis *upstream.Redis) *Checker {
	return &Checker{redis: redis, answers: map[question]remembered{}}
}

// Check asks whether who may run the commands right now, without running them. It returns nil if so, and
// otherwise the error for the client. Only this answer may let the proxy act on a user's behalf.
func (c *Checker) Check(who *upstream.Identity, commands ...[]byte) error {
	for _, command := range commands {
		if err := c.redis.CheckACL(who, command); err != nil {
			return err
		}
	}
	return nil
}

// Recall says whether who may run commands of the kind that topic names, going by an answer of the last few seconds.
//
// If it has no such answer, it asks about the commands that examples returns: plain are those that the client itself needs, and extra
// those that the proxy would add. The refusal of a plain command is not remembered, since it may concern only that key.
func (c *Checker) Recall(who *upstream.Identity, topic string, examples func() (plain, extra [][]byte)) Answer {
	q := question{who.User, who.DB, topic}
	if answer, ok := c.lookUp(q); ok {
		return answer
	}
	plain, extra := examples()
	answer := answerIn(c.Check(who, plain...))
	if answer == Denied {
		c.Forget(who, topic)
		return Denied
	}
	if answer == Allowed {
		answer = answerIn(c.Check(who, extra...))
	}
	c.store(q, answer)
	return answer
}

// Forget drops an answer that Redis has just contradicted.
func (c *Checker) Forget(who *upstream.Identity, topic string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.answers, question{who.User, who.DB, topic})
}

func answerIn(err error) Answer {
	switch {
	case err == nil:
		return Allowed
	case !errors.As(err, new(resp.ErrorReply)):
		return Unknown
	}
	return Denied
}

// lookUp returns a remembered answer. Only the first caller is told that it has expired, and asks Redis. The others use the old answer meanwhile.
func (c *Checker) lookUp(q question) (_ Answer, current bool) {
	now := time.Now()
	c.mu.Lock()
	defer c.mu.Unlock()
	known, ok := c.answers[q]
	if ok && now.After(known.until) {
		c.answers[q] = remembered{known.answer, now.Add(answerLife)}
		return Unknown, false
	}
	return known.answer, ok
}

func (c *Checker) store(q question, answer Answer) {
	life := answerLife
	if answer == Unknown {
		life = unknownLife
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.answers) >= maxAnswers {
		clear(c.answers)
	}
	c.answers[q] = remembered{answer, time.Now().Add(life)}
}
