package aside

import (
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/policy"
)

func TestShapes(t *testing.T) {
	for name, want := range map[string]string{
		"": "", "home": "home", "42": "#", "user42": "user#", "user:42:profile": "user:#:profile", "user:alice": "user:#",
		"page:9f86d081:html": "page:#:html", "s:123e4567-e89b-12d3-abcd-426614174000": "s:#-#-#-#-#",
		"xK3vQ9zL": "#", "aVeryLongRandomTokenWithNoDigits": "#",
	} {
		if got := string(appendShape(nil, []byte(name))); got != want {
			t.Errorf("%q has the shape %q, want %q", name, got, want)
		}
	}
}

func newShapeTable() *shapeTable {
	stats := base.NewStats(prometheus.NewRegistry())(&policy.Rule{Kind: policy.CacheAside})
	return &shapeTable{stats: &stats.AsideStats, shapes: map[shapeID]*evidence{}}
}

func TestDistinctKeysOfOneShapeTakeOneEntry(t *testing.T) {
	table, last := newShapeTable(), shapeID(0)
	key := make([]byte, 0, 32)
	for i := range int64(10_000_000) {
		if shape := shapeOf(strconv.AppendInt(append(key, "u:"...), i, 10)); shape != last {
			table.update(shape, func(e *evidence) { e.noteLease(false) })
			last = shape
		}
	}
	if len(table.shapes) != 1 {
		t.Errorf("%d shapes", len(table.shapes))
	}
}

func TestKeysWithNoCommonShapeTakeBoundedMemoryAndSpareAKnownShape(t *testing.T) {
	table, known := newShapeTable(), shapeOf([]byte("page:1"))
	table.update(known, func(e *evidence) { e.noteLoad(time.Second) })
	random, key := rand.New(rand.NewPCG(1, 2)), make([]byte, 12)
	for range 50 * maxShapes {
		for i := range key {
			key[i] = byte('g' + random.IntN(20))
		}
		table.update(shapeOf(key), func(e *evidence) { e.noteLease(false) })
	}
	if len(table.shapes) != maxShapes || table.get(known).load != time.Second {
		t.Errorf("%d shapes, and the known one takes %v", len(table.shapes), table.get(known).load)
	}
}

func TestOneSlowLoadDoesNotChangeTheUsualTime(t *testing.T) {
	var e evidence
	for range 7 {
		e.noteLoad(50 * time.Millisecond)
	}
	e.noteLoad(20 * time.Second)
	if e.load != 50*time.Millisecond {
		t.Errorf("the load time is %v", e.load)
	}
}

func TestTheBackoffDoublesWhileHoldsKeepLapsing(t *testing.T) {
	var e evidence
	now := time.Unix(1, 0)
	e.noteHold(false, now)
	for want := firstBackoff; want < 2*longestBackoff; want *= 2 {
		e.noteHold(false, now)
		if got := e.holdsFrom.Sub(now); got != min(want, longestBackoff) {
			t.Fatalf("the backoff is %v, want %v", got, want)
		}
		now = e.holdsFrom
	}
}

func TestPatienceGoesByTheLibrarysName(t *testing.T) {
	for name, want := range map[string]time.Duration{
		"": defaultPatience, "redis-rb": defaultPatience, "redis-py(django-redis_v5)": 4 * time.Second, "Jedis": 1800 * time.Millisecond,
	} {
		if got := libraries[libraryOf(feature.Peer{Library: name})].patience; got != want {
			t.Errorf("%q may be held for %v, want %v", name, got, want)
		}
	}
}
