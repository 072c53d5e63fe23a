package postgres

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// takeoverTime is how long Remove leaves for another proxy to take the slot, which is enough for several tries.
// A proxy that comes later makes a new slot.
const takeoverTime = 2 * time.Second

// Remove implements [backend.Remover].
func (f *feed) Remove(ctx context.Context, group string) error {
	// No proxy can take the slot while the server is down, so the wait begins only once it answers.
	if _, err := f.readSlots(ctx); err != nil {
		return err
	}
	if !wake.Sleep(ctx, takeoverTime) {
		return ctx.Err()
	}
	slots, err := f.readSlots(ctx)
	if err != nil {
		return err
	}
	for _, s := range slots {
		switch {
		case !strings.HasPrefix(s.Name, f.slotPrefix(group)):
		case s.PID == 0:
			err = errors.Join(err, f.exec(ctx, "SELECT pg_drop_replication_slot($1)", s.Name))
		case s.PID == f.senderPID:
			return errors.New("PostgreSQL has not let go of the slot yet")
		}
	}
	if err != nil {
		return err
	}
	err = f.dropUnusedPublication(ctx, f.publication)
	if hasState(err, insufficientPrivilege) {
		return nil // The tables' owner made the publication, and may drop it.
	}
	return err
}

func (f *feed) dropUnusedPublication(ctx context.Context, publication string) error {
	slots, err := f.readSlots(ctx)
	if err != nil || slices.ContainsFunc(slots, func(s feedSlot) bool { return strings.HasPrefix(s.Name, publication) }) {
		return err
	}
	return f.exec(ctx, "DROP PUBLICATION IF EXISTS "+publication)
}
