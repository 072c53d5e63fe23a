package aside

import (
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// answersNoNil is the age that fill.lua gives for a write with no nil outstanding.
const answersNoNil = -1

// Fill is a client's write of a value, which may answer a nil.
type Fill struct {
	// Command is the script to send in place of the write, or behind it.
	Command []byte

	rule      *Rule
	shape     shapeID
	droppable bool
	took      time.Duration // since its own connection got a nil for the key; 0 if it got none
}

// Write is what NewFill needs to know of a client's write.
type Write struct {
	Key      []byte
	ClientID int
	// Args is the command, if the script is to run it. If nil, the script follows the write, which is then never dropped.
	Args      [][]byte
	MayBeLock bool
	Given     time.Duration // the TTL before jitter; 0 if there was no jitter
}

// NewFill prepares the script for a write.
func (r *Rule) NewFill(w Write) *Fill {
	f := &Fill{rule: r, shape: r.shapeOf(w.Key), droppable: w.Args != nil && !w.MayBeLock}
	if at, found := r.clients.takeNil(w.ClientID, w.Key); found {
		f.took = r.Now().Sub(at)
	}
	e := r.shapes.get(f.shape)
	var args [][]byte
	for _, arg := range []string{
		"EVAL", fillSource, "1", string(w.Key), command.Companion(RecordKind, w.Key), store.Companion(w.Key), r.clientName(w.ClientID),
		flag(e.overlapped), flag(f.droppable && !e.rewritten()), store.Millis(w.Given),
	} {
		args = append(args, []byte(arg))
	}
	f.Command = resp.AppendCommand(nil, append(args, w.Args...)...)
	return f
}

// Replied learns from the script's reply, and returns the write's own.
func (f *Fill) Replied(reply []byte) []byte {
	if len(reply) == 0 || resp.IsError(reply) {
		return reply
	}
	fields := resp.Elements(reply)
	age, _ := resp.Int(fields[1])
	replaced, _ := resp.Int(fields[2])
	if dropped, _ := resp.Int(fields[3]); dropped > 0 {
		f.rule.Stats.Voided.Inc()
	}
	f.rule.shapes.update(f.shape, func(e *evidence) {
		switch {
		case age >= 0:
			e.noteLoad(time.Duration(age) * time.Millisecond)
		case f.took > 0 && f.took < nilMemory:
			// The load took longer than its nil was outstanding.
			e.noteLoad(f.took)
		default:
			if replaced > 0 && age == answersNoNil {
				e.noteWrite(true)
			}
			return
		}
		e.kept = !f.droppable
		e.noteWrite(false)
		e.noteLease(true)
	})
	return fields[0]
}
