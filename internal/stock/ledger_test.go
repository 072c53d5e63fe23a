package stock

import (
	"strconv"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/rollback"
)

func TestTheLastTakeIsKnownThoughRepliesOvertakeEachOther(t *testing.T) {
	var l ledger
	mug := stockKey{0, "mug"}
	l.note(mug, soldUnits{order: "second", left: 3}, 0)
	l.note(mug, soldUnits{order: "first", left: 4}, 0)
	if take := l.recent[takeKey{mug, false}]; take.order != "second" || take.latest != 2 {
		t.Errorf("of two that overlap: %+v", take)
	}
	l.note(mug, soldUnits{order: "restocked", left: 99}, 1)
	if take := l.recent[takeKey{mug, false}]; take.order != "restocked" {
		t.Errorf("after a restock: %+v", take)
	}
}

func TestTheLedgerIsBoundedAndKnowsWhatItForgot(t *testing.T) {
	var l ledger
	for i := range 2*generationKeys + 1 {
		l.note(stockKey{0, strconv.Itoa(i)}, soldUnits{}, 0)
	}
	for kept, want := range map[rollback.Serial]bool{generationKeys - 1: true, generationKeys: false} {
		if takes, incomplete := l.notKept(&rollback.Loss{Kept: kept}); len(takes) != generationKeys+1 || incomplete != want {
			t.Errorf("after %d there are %d takes, and incomplete is %v", kept, len(takes), incomplete)
		}
	}
}
