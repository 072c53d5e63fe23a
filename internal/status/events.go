package status

import (
	"cmp"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/sample"
)

const (
	keptEvents = 200
	// A problem that comes back within sameEventWithin continues its earlier event.
	sameEventWithin = time.Minute
)

// Event is a problem from its start to its end, or something that happened at one moment. Times are in Unix milliseconds.
type Event struct {
	Title    string `json:"title"`
	Severity string `json:"severity"` // critical, warning or note
	Start    int64  `json:"start"`
	End      int64  `json:"end"` // 0 while it lasts
	// Recovered says that End is when things began to work again, and not merely the last time that something happened.
	Recovered bool            `json:"recovered,omitempty"`
	Cause     string          `json:"cause"`
	Key       string          `json:"key,omitempty"`
	HotKeys   []sample.HotKey `json:"hotKeys,omitempty"` // at the start of a problem of Redis

	problem Problem // as it was last found
}

// events holds the events of the last hour, the oldest first.
type events []Event

func (e *events) note(title string, start, end time.Time) {
	*e = append(*e, Event{Title: title, Severity: "note", Start: start.UnixMilli(), End: end.UnixMilli()})
}

// follow opens an event for each new problem, and ends those whose problem has gone.
func (e *events) follow(now time.Time, problems []Problem, hotKeys func() []sample.HotKey) {
	for i, event := range *e {
		if event.End == 0 && !slices.ContainsFunc(problems, func(p Problem) bool { return p.id == event.problem.id }) {
			(*e)[i].End, (*e)[i].Recovered = max(event.Start, cmp.Or(event.problem.last, now).UnixMilli()), event.problem.lingers <= recoveredAfter
		}
	}
	for _, p := range problems {
		i := slices.IndexFunc(*e, func(event Event) bool {
			return event.problem.id == p.id && (event.End == 0 || !p.Effect && now.Sub(time.UnixMilli(event.End)) < sameEventWithin)
		})
		if i < 0 && p.Effect {
			continue
		}
		if i < 0 {
			i, *e = len(*e), append(*e, Event{Title: p.Title, Severity: "warning", Start: now.UnixMilli()})
			if p.Subject == "redis" {
				(*e)[i].HotKeys = hotKeys()
			}
		}
		(*e)[i].update(p)
	}
	e.trim(now)
}

// update keeps an event's most severe title. It also keeps the first cause since the event began or came back, since later errors tend
// to be effects of the first.
func (event *Event) update(p Problem) {
	if p.Critical && event.Severity != "critical" {
		event.Title, event.Severity = p.Title, "critical"
	}
	if event.Cause == "" || event.End != 0 {
		event.Cause, event.Key = p.Cause, p.Key
	}
	event.problem, event.End, event.Recovered = p, 0, false
}

func (e *events) trim(now time.Time) {
	excess := len(*e) - keptEvents
	*e = slices.DeleteFunc(*e, func(event Event) bool {
		// An ongoing event is always kept, since the next refresh would only open it again.
		if event.End == 0 || excess <= 0 && event.End >= now.Add(-kept).UnixMilli() {
			return false
		}
		excess--
		return true
	})
}
