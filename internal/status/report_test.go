package status

import (
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
)

func TestEachShapeIsToldWhatToChange(t *testing.T) {
	play(t, `{prefix: ":1:"}`, func(s *scene) {
		s.stats().Misses.Add(1000)
		s.stats().Coalesced.Add(90)
		s.stats().SlowLoads.Inc()
		s.setShapes(map[string]aside.Tally{
			":1:quick:*": {Nils: 10, Saved: 90, Fills: 10, LoadTime: time.Second},
			":1:slow:*":  {Nils: 40, Fills: 40, InVain: 30, InVainTime: 6 * time.Second, SlowestShared: 1300 * time.Millisecond},
			":1:never:*": {Nils: 857, InVain: 20, InVainTime: 4 * time.Second},
			":1:lone:*":  {Nils: 3, Fills: 3},
		})
		r := s.watch(poll)
		says(s.t, []Remark{r.Rules[0].Verdict}, "Helps: 90 loads saved.")
		for i, want := range [][]string{
			{":1:slow:*", "Loads take up to 1.3 s", "hold: 2s"},
			{":1:never:*", "Never filled", `{prefix: ":1:never:", hold: 0}`},
			{":1:quick:*", "Nothing to change"},
			{":1:lone:*", "No load was shared"},
		} {
			row := r.Rules[0].Shapes[i]
			says(s.t, []Remark{{Text: row.Name}, row.Advice}, want...)
		}
		says(s.t, []Remark{{Text: r.Problems[0].Detail}}, "hold: 2s")

		s.reload(`{prefix: ":1:", hold: 2s}`)
		s.headerIs(s.watch(poll), "")
	})
}

func TestARuleOfItsOwnIsAdvisedOnlyIfNothingElseChanges(t *testing.T) {
	for _, c := range []struct{ rule, other, want string }{
		{`{prefix: "a:"}`, "a:c:*", `{prefix: "a:b:", hold: 0}`},
		{`{prefix: "a:", recomputable: true}`, "a:c:*", `{prefix: "a:b:", hold: 0, recomputable: true}`},
		{`{prefix: "a:"}`, "a:b:*:filled:*", ""},
		{`{prefix: "a:b:"}`, "", ""},
		{`{prefix: "a:", ttl: 1h}`, "", ""},
		{`{prefix: "a:", hold: 1s, max_loads: 2}`, "", ""},
		{`{prefix: "a:", invalidate_on: [{source: shop, table: users}]}`, "", ""},
	} {
		play(t, c.rule, func(s *scene) {
			got := ownRule(s.current().Rules[0], "a:b:*", []string{"a:b:*", c.other})
			if got != c.want {
				s.t.Errorf("under %s, beside %q: %q, want %q", c.rule, c.other, got, c.want)
			} else if got != "" {
				s.reload(c.rule + ", " + got)
			}
		})
	}
}

func TestShapesBeyondAFewShareARow(t *testing.T) {
	play(t, `{prefix: ""}`, func(s *scene) {
		all := map[string]aside.Tally{"slow:*": {Nils: 1, SlowestShared: time.Second}}
		for i := range 1000 {
			all[fmt.Sprint(i, ":*")] = aside.Tally{Saved: 2}
		}
		rows := shapeRows(s.current().Rules[0], all)
		if last := rows[len(rows)-1]; len(rows) != shownShapes+1 || rows[0].Name != "slow:*" || last.Name != "995 other shapes" || last.Figures[1].Value != 1990 {
			s.t.Errorf("%+v", rows)
		}
	})
}

func TestDroppedFillsAreExplainedForAnHour(t *testing.T) {
	play(t, `{prefix: "page:", recomputable: true}`, func(s *scene) {
		read := s.stats().Misses.Inc
		says(s.t, s.watch(poll, read).Rules[0].Remarks, "Stale fills dropped: none.")
		s.stats().Voided.Add(3)
		time.Sleep(58 * time.Minute)
		rule := s.watch(poll, read).Rules[0]
		says(s.t, append(rule.Remarks, rule.Verdict), "Helps: 3 stale fills dropped.", "Stale fills dropped: 3. Each came from a load")
		says(s.t, s.watch(4*time.Minute, read).Rules[0].Remarks, "Stale fills dropped: none.")
	})
}

func TestMissesThatMeetMaxLoadsAreShownWithWhatToChange(t *testing.T) {
	play(t, `{prefix: "report:", hold: 3s, max_loads: 8}`, func(s *scene) {
		s.stats().QueuedLoads.Set(40)
		r := s.watch(2*poll, s.stats().Misses.Inc, s.stats().RefusedLoads.Inc)
		s.headerIs(r, "Misses of report:* get errors, since max_loads are running (critical: true)")
		says(s.t, r.Rules[0].Remarks, "2 reads got an error", "Raise max_loads", "40 reads waiting")
		s.stats().QueuedLoads.Set(0)
		back := time.Now()
		time.Sleep(30 * time.Minute)
		r = s.watch(poll)
		s.recoveredNear(r, back)
		says(s.t, r.Rules[0].Remarks, "2 reads got an error")
	})
}

func TestARemovedRulesFailuresStayInTheTotals(t *testing.T) {
	play(t, productRule, func(s *scene) {
		s.watch(10*poll, func() { s.load(errNoTable) })
		s.reload("")
		r := s.watch(time.Minute)
		s.headerIs(r, "")
		failed := r.Charts[len(r.Charts)-1]
		if total := r.Totals[3]; total.Title != "Failed loads" || total.Value != 10 || slices.Max(failed.Values) <= 0 {
			s.t.Errorf("%+v, and the chart has %v", total, failed)
		}
	})
}

func TestASuspensionIsAGap(t *testing.T) {
	h := history{columns: map[series]int{{metric: "commands_total"}: 0}}
	for i, second := range []int64{0, 5, 30, 35} {
		h.points = append(h.points, point{time.Unix(second, 0), []float64{float64(i)}})
	}
	if v := h.charts(relayCharts, "")[0].Values; v[0] != 0.2 || !math.IsNaN(float64(v[1])) || v[2] != 0.2 {
		t.Errorf("the chart has %v", v)
	}
}
