package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/sample"
)

const keptEvents = 200

// Event is a problem from its start to its end, or something that happened at one moment. Times are in Unix milliseconds.
type Event struct {
	Title    string          `json:"title"`
	Severity string          `json:"severity"` // critical, warning or note
	Start    int64           `json:"start"`
	End      int64           `json:"end"` // 0 while it lasts
	Cause    string          `json:"cause"`
	HotKeys  []sample.HotKey `json:"hotKeys,omitempty"` // at its start

	lingers time.Duration
}

// events is those of the last hour, the oldest first.
type events []Event

func (e *events) note(title string, start, end time.Time) {
	*e = append(*e, Event{Title: title, Severity: "note", Start: start.UnixMilli(), End: end.UnixMilli()})
}

// follow opens an event for each new problem, and ends those whose problem has gone.
func (e *events) follow(now time.Time, problems []Problem, hotKeys func() []sample.HotKey) {
	unseen := map[string]Problem{}
	for _, p := range problems {
		unseen[p.Title] = p
	}
	for i := range *e {
		event := &(*e)[i]
		if event.End != 0 {
			continue
		}
		if problem, lasts := unseen[event.Title]; lasts {
			// The first cause is kept, since later ones tend to be its effects.
			event.Cause = cmp.Or(event.Cause, problem.Cause)
			delete(unseen, event.Title)
		} else {
			event.End = max(event.Start, now.Add(-event.lingers).UnixMilli())
		}
	}
	for _, p := range problems {
		if _, isNew := unseen[p.Title]; isNew {
			event := Event{Title: p.Title, Severity: "warning", Start: now.UnixMilli(), Cause: p.Cause, HotKeys: hotKeys(), lingers: p.lingers}
			if p.Critical {
				event.Severity = "critical"
			}
			*e = append(*e, event)
		}
	}
	excess := len(*e) - keptEvents
	*e = slices.DeleteFunc(*e, func(event Event) bool {
		// An event that lasts is kept in any case: it would only begin again.
		if event.End == 0 || excess <= 0 && event.End >= now.Add(-kept).UnixMilli() {
			return false
		}
		excess--
		return true
	})
}
