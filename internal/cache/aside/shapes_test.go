package aside

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/policy"
)

func newTable() *shapeTable {
	stats := base.NewStats(stats.Metrics{Registerer: prometheus.NewRegistry()})(&policy.Rule{Kind: policy.CacheAside})
	return &shapeTable{shapes: map[uint64]*evidence{}, stats: &stats.AsideStats}
}

func TestKeysWithNoCommonShapePushOutOnlyEachOther(t *testing.T) {
	table, known := newTable(), shapeOf([]byte("user:1"))
	for range 3 {
		table.update(known, func(e *evidence) { e.noteFill(time.Second) })
	}
	random, key := rand.New(rand.NewPCG(1, 2)), make([]byte, 12)
	for range 25 * maxShapes {
		for i := range key {
			key[i] = "abcdefghijklmnopqrstuvwxyz:"[random.IntN(27)]
		}
		for range 4 {
			table.update(shapeOf(key), func(e *evidence) { e.noteNil(time.Time{}, time.Second) })
		}
	}
	if len(table.shapes) != maxShapes || table.get(known).usual != time.Second || table.filled != 1 {
		t.Errorf("there are %d shapes, %d of them filled, and the known one loads in %v", len(table.shapes), table.filled, table.get(known).usual)
	}
}

func TestASlugStartsWithTheLoadTimeOfItsFamilyButNotWithItsLapses(t *testing.T) {
	table := newTable()
	table.update(shapeOf([]byte("post:hello")), func(e *evidence) { e.noteFill(time.Second) })
	table.update(shapeOf([]byte("post:gone")), func(e *evidence) { e.noteLease(false) })
	if e := table.get(shapeOf([]byte("post:world"))); e.usual != time.Second || e.seldomFilled(time.Now()) {
		t.Errorf("a new slug has %+v", e)
	}
	if e := table.get(shapeOf([]byte("post:gone"))); !e.seldomFilled(time.Now()) {
		t.Error("the slug that lapsed is still held")
	}
}

func TestHoldingBacksOffForLongerEachTime(t *testing.T) {
	var e evidence
	now := time.Unix(1000, 0)
	for _, want := range []time.Duration{0, firstBackoff, 2 * firstBackoff, 4 * firstBackoff} {
		e.noteHold(false, now)
		if got := max(e.holdsFrom.Sub(now), 0); got != want {
			t.Fatalf("it backs off for %v, want %v", got, want)
		}
		now = now.Add(want + time.Second)
	}
}

func TestAPoolThatIsFullAgainIsLeftAloneForLonger(t *testing.T) {
	for pool, lengths := range map[Pool][]time.Duration{
		Blocks: {5 * time.Minute, time.Hour, time.Hour},
		Raises: {5 * time.Minute, time.Hour, 12 * time.Hour, 24 * time.Hour},
	} {
		var p pools
		now := time.Unix(1e9, 0)
		for _, want := range lengths {
			pause, _ := p.noteFull(pool, now)
			if pause.Length != want || !p.passes(true, now) || p.passes(false, now) != (pool == Raises) {
				t.Errorf("a pool that %s has the pause %+v, want %v", pool, pause, want)
			}
			now = now.Add(want)
			if p.passes(true, now) {
				t.Error("the pause has not ended")
			}
		}
	}
}
