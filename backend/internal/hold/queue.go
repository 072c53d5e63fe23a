// Package hold keeps a stream's changes back until readers can see their transactions. Otherwise:
//
//  1. the commit is in the log, and is sent, but waits for a synchronous replica, or just for its turn;
//  2. the key is deleted;
//  3. a reader loads the old row, and caches it;
//  4. the commit becomes visible, and nothing deletes the key again.
package hold

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/backend"
)

// maxHeld bounds the changes that wait to become visible, and the transactions queued behind them. Below it, later
// commits overtake one that waits, as for a synchronous replica. At the bound, the stream stops reading.
const maxHeld = 16384

// Transaction is a transaction that the log has, so its commit has at least begun. C is what the driver needs
// in order to ask whether that commit is visible.
type Transaction[C any] struct {
	Commit C
	// Visible says that readers can see the transaction. Changes that are added to it later do not wait.
	Visible bool

	changes []backend.Change
}

// Hidden reports whether the transaction has changes that must wait.
func (t *Transaction[C]) Hidden() bool { return !t.Visible && len(t.changes) > 0 }

// Queue has transactions in the log's order, from the first with changes that have not been released.
type Queue[C any] struct {
	list []*Transaction[C]
	held int // changes in list
}

// Begin adds a transaction. No more changes may be added to earlier ones.
func (q *Queue[C]) Begin(commit C) *Transaction[C] {
	if q.held == 0 {
		q.list = q.list[:0]
	}
	t := &Transaction[C]{Commit: commit}
	q.list = append(q.list, t)
	return t
}

// Add adds changes to the transaction that was begun last.
func (q *Queue[C]) Add(changes ...backend.Change) {
	t := q.list[len(q.list)-1]
	t.changes = append(t.changes, changes...)
	q.held += len(changes)
}

// Transactions returns the queue's own list, in which the caller marks those that are visible.
func (q *Queue[C]) Transactions() []*Transaction[C] { return q.list }

// AnyHidden reports whether a change is waiting.
func (q *Queue[C]) AnyHidden() bool { return slices.ContainsFunc(q.list, (*Transaction[C]).Hidden) }

func (q *Queue[C]) full() bool { return q.held >= maxHeld || q.held > 0 && len(q.list) >= maxHeld }

// Release takes out the changes that are visible, and sets List and HeldSince. It also returns the first transaction
// that still has changes, or nil. The stream must report no position past the start of that transaction.
func (q *Queue[C]) Release() (changes backend.Changes, oldest *Transaction[C]) {
	for _, t := range q.list {
		if t.Visible {
			changes.List, t.changes = append(changes.List, t.changes...), nil
		}
	}
	q.held -= len(changes.List)
	if i := slices.IndexFunc(q.list, (*Transaction[C]).Hidden); i >= 0 {
		q.list = q.list[i:]
		changes.HeldSince = q.list[0].changes[0].Committed
		return changes, q.list[0]
	}
	q.list = q.list[max(len(q.list)-1, 0):] // The last transaction may get more changes.
	return changes, nil
}
