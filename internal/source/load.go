package source

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
)

// ErrUnwanted ends a load that was dropped unsent, as nobody waited for it.
var ErrUnwanted = errors.New("nobody waits for the load")

// Load is a key to load, and who asks for it.
type Load struct {
	backend.Request
	Asker
}

// An Asker waits for one load. Any goroutine may call its methods, and neither may block.
type Asker interface {
	// Wanted is asked before the query is sent, perhaps many times. A query that has been sent runs on, wanted or not.
	// It may be called under the loader's lock, so it must not call the loader, nor take a lock that is held during Start.
	Wanted() bool
	// Loaded is called once, perhaps before Start returns. The loads of a batch get their calls one after another.
	Loaded(backend.Value, error)
}

// MaxQueueWait is how long a load may wait for its query to begin. That query then has the source's timeout.
const MaxQueueWait = time.Minute

type answer struct {
	value backend.Value
	err   error
}

// waiter is the Asker of a caller that blocks.
type waiter chan answer

func (waiter) Wanted() bool { return true }

func (w waiter) Loaded(value backend.Value, err error) { w <- answer{value, err} }
