package upstream

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/resp"
)

var (
	// ErrNotSent means that a command did not reach Redis.
	ErrNotSent = errors.New("cannot reach Redis, so the command was not sent")
	// ErrOutcomeUnknown means that a command may or may not have run.
	ErrOutcomeUnknown = errors.New("lost the connection to Redis, so the command's outcome is unknown")
	// ErrPartial is ErrOutcomeUnknown for a command that was split among nodes.
	ErrPartial = errors.New("only a part of the command is known to have failed, so its outcome is unknown")
	// ErrLogin means that Redis no longer accepts a client's credentials.
	ErrLogin = errors.New("the client's credentials no longer work")
	// ErrAbandoned means that the connection's user closed it.
	ErrAbandoned = errors.New("the connection was closed")
)

func notSent(cause error) error { return fmt.Errorf("%w: %w", ErrNotSent, cause) }

var lossReplies = [][]byte{
	bytes.TrimSpace(resp.Error(ErrNotSent)),
	bytes.TrimSpace(resp.Error(ErrOutcomeUnknown)),
	bytes.TrimSpace(resp.Error(ErrPartial)),
}

// IsLoss reports whether reply stands for ErrNotSent, ErrOutcomeUnknown or ErrPartial.
func IsLoss(reply []byte) bool {
	return slices.ContainsFunc(lossReplies, func(loss []byte) bool { return bytes.HasPrefix(reply, loss) })
}

// Under maxmemory-clients, Redis closes a connection whose replies are too large, and does not say which reply was. So when
// Redis closes a connection, the oldest evictionSuspects unanswered requests are marked as possible causes.
const evictionSuspects = 4

type evictionSuspect struct{ error }

func (e evictionSuspect) Unwrap() error { return e.error }

// MayBeEvicted reports whether the reply that err stands for may have been so large that Redis closed the connection.
func MayBeEvicted(err error) bool { return errors.As(err, new(evictionSuspect)) }
