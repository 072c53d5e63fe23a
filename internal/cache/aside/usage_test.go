package aside

import (
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/base"
	"github.com/cacheproxy/cacheproxy/policy"
)

func ruleAt(prefix string, clock *time.Time) *Rule {
	return &Rule{
		Runtime: &base.Runtime{Rule: &policy.Rule{Prefix: prefix}, Now: func() time.Time { return *clock }},
		shapes:  shapes{byID: map[uint64]*knownShape{}},
	}
}

func TestAShapeIsNamedWithoutItsKeysSecrets(t *testing.T) {
	for _, c := range []struct{ prefix, keys, want string }{
		{":1:", ":1:report:7 :1:report:8", ":1:report:*"},
		{":1:", ":1:item_7 :1:item_81", ":1:item_*"},
		{":1:item_", ":1:item_7", ":1:item_*"},
		{"", "user:7:orders:1 user:8:orders:2", "user:*:orders:*"},
		{"", "session:swordfish session:hunter", "session:*"},
		{"", "code:ABCD12 code:ABCD12 code:WXYZ34", "code:*"},
		{"", "cart:0cc175b9c0f1b6a831c399e269772661:7", "cart:*:*"},
		{"", "homepage", "*"},
		{"", "a\u202eb:7", "a\ufffdb:*"},
	} {
		now := time.Now()
		r := ruleAt(c.prefix, &now)
		for key := range strings.FieldsSeq(c.keys) {
			r.count(shapeOf([]byte(key)), []byte(key), now, Tally{Nils: 1})
		}
		if got := r.Shapes(); !maps.Equal(got, map[string]Tally{c.want: {Nils: len(strings.Fields(c.keys))}}) {
			t.Errorf("%s under %q: %v, want %s", c.keys, c.prefix, got, c.want)
		}
	}
}

func TestAShapesTallyCoversTheLastHour(t *testing.T) {
	now := time.Now()
	r := ruleAt("", &now)
	r.count(shapeOf([]byte("a:1")), []byte("a:1"), now, Tally{Saved: 1, SlowestShared: time.Minute})
	now = now.Add(49 * time.Minute)
	r.count(shapeOf([]byte("a:2")), []byte("a:2"), now, Tally{Saved: 2, SlowestShared: time.Second})
	for _, want := range []map[string]Tally{{"a:*": {Saved: 3, SlowestShared: time.Minute}}, {"a:*": {Saved: 2, SlowestShared: time.Second}}, {}} {
		if got := r.Shapes(); !maps.Equal(got, want) {
			t.Errorf("%v, want %v", got, want)
		}
		now = now.Add(31 * time.Minute)
	}
}

func TestCountingAllocatesNothingEvenIfEachKeyHasItsOwnShape(t *testing.T) {
	now, key, n := time.Now(), []byte("user:aaaa:7"), 0
	r := ruleAt("", &now)
	miss := func() {
		n++
		key[5], key[6], key[7], key[8] = 'a'+byte(n%26), 'a'+byte(n/26%26), 'a'+byte(n/676%26), 'a'+byte(n/17576%26)
		r.count(shapeOf(key), key, now, Tally{Nils: 1})
	}
	for range maxShapes {
		miss()
	}
	if allocations := testing.AllocsPerRun(10*maxShapes, miss); allocations != 0 || len(r.Shapes()) != maxShapes {
		t.Errorf("%v allocations for a miss, and %d shapes", allocations, len(r.Shapes()))
	}
}

func TestEnoughHoldIsRoundAndLongerThanTheLoad(t *testing.T) {
	const ms = time.Millisecond
	for load, want := range map[time.Duration]time.Duration{210 * ms: 300 * ms, 790 * ms: 1000 * ms, 1300 * ms: 2000 * ms, 20000 * ms: 25000 * ms} {
		if got := EnoughHold(load); got != want {
			t.Errorf("%v for a load of %v, want %v", got, load, want)
		}
	}
}
