package testenv

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
)

// Each execution takes a number from the sequence and passes two gates, which are advisory locks:
// gate 0, common to all, and the gate of its own number. Rolling back the inner block lets go of
// them, even if the statement is canceled.
const probeSchema = `
CREATE SEQUENCE probe_%[1]d_count;
CREATE FUNCTION probe_%[1]d() RETURNS boolean LANGUAGE plpgsql VOLATILE AS $$
DECLARE
	execution integer := nextval('probe_%[1]d_count');
BEGIN
	-- Counting is a write, which must not make a read wait for a synchronous replica.
	PERFORM set_config('synchronous_commit', 'off', true);
	BEGIN
		PERFORM pg_advisory_xact_lock_shared(%[1]d, 0), pg_advisory_xact_lock_shared(%[1]d, execution);
		RAISE EXCEPTION 'passed';
	EXCEPTION WHEN raise_exception THEN
		RETURN true;
	END;
END $$`

// Probe counts and pauses the executions of a query, inside PostgreSQL. A paused execution has
// taken its snapshot: it will return the rows as they were, whatever is committed meanwhile.
//
//	probe := db.Probe(t)
//	query := "SELECT name FROM users WHERE id = :id AND " + probe.SQL
//
// Its methods fail the test on an error, so they belong on the test's goroutine.
type Probe struct {
	// SQL is a condition for the WHERE clause. It is true, and is evaluated once per execution
	// however many rows match, even none.
	SQL string

	t      testing.TB
	id     int32
	pool   *sql.DB
	keeper *sql.Conn // the session that holds the shut gates; nil while all are open
}

// Probe installs a new probe in a PostgreSQL database. Its gates open when the test ends.
func (d *Database) Probe(t testing.TB) *Probe {
	t.Helper()
	id := names.Add(1)
	d.Exec(t, fmt.Sprintf(probeSchema, id))
	p := &Probe{SQL: fmt.Sprintf("(SELECT probe_%d())", id), t: t, id: id, pool: d.DB}
	t.Cleanup(p.Resume)
	return p
}

// Count is the number of executions that have begun, paused ones included.
func (p *Probe) Count() int {
	p.t.Helper()
	return p.queryInt(fmt.Sprintf("SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM probe_%d_count", p.id))
}

// Pause makes every execution wait, from now until Resume.
func (p *Probe) Pause() {
	p.t.Helper()
	p.moveGate("pg_advisory_lock", 0)
}

// PauseNext makes only the next execution wait, until resume or Resume. Later ones overtake it.
func (p *Probe) PauseNext() (resume func()) {
	p.t.Helper()
	for {
		next := p.Count() + 1
		p.moveGate("pg_advisory_lock", next)
		resume = func() { p.moveGate("pg_advisory_unlock", next) }
		if p.Count() < next {
			return resume
		}
		resume() // that execution may have passed before the gate shut
	}
}

// Resume lets every paused execution go on, and pauses no more.
func (p *Probe) Resume() {
	p.t.Helper()
	if p.keeper == nil {
		return
	}
	keeper := p.keeper
	p.keeper = nil
	// This fails only if the test has ended the session, and then the locks are gone with it.
	_, _ = keeper.ExecContext(context.Background(), "SELECT pg_advisory_unlock_all()")
	_ = keeper.Close()
}

// Paused is the number of executions that are waiting now.
func (p *Probe) Paused() int {
	p.t.Helper()
	return p.queryInt(fmt.Sprintf("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND classid = %d AND NOT granted", p.id))
}

// AwaitPaused waits until at least n executions are waiting.
func (p *Probe) AwaitPaused(n int) {
	p.t.Helper()
	Eventually(p.t, fmt.Sprintf("%d paused queries", n), func() bool { return p.Paused() >= n })
}

func (p *Probe) moveGate(function string, gate int) {
	p.t.Helper()
	var err error
	if p.keeper == nil {
		p.keeper, err = p.pool.Conn(context.Background())
		must(p.t, err)
	}
	_, err = p.keeper.ExecContext(context.Background(), fmt.Sprintf("SELECT %s(%d, %d)", function, p.id, gate))
	must(p.t, err)
}

func (p *Probe) queryInt(query string) (n int) {
	p.t.Helper()
	must(p.t, p.pool.QueryRow(query).Scan(&n))
	return n
}
