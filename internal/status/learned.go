package status

import "slices"

// skipReasons are why a cache-aside rule gives a reader nil during another's load.
var skipReasons = []measure{
	counted("Not held: never filled", "holds_skipped_total/unfilled"),
	counted("Not held: load too slow", "holds_skipped_total/slow_load"),
	counted("Not held: shared connection", "holds_skipped_total/shared_connection"),
	counted("Not held: full pool", "holds_skipped_total/pool"),
	counted("Not held: backing off", "holds_skipped_total/backoff"),
	counted("Not held: deleted", "holds_skipped_total/deleted"),
}

// learned returns what a cache-aside rule knows of its keys, and what it has done about that in a period.
func learned(p period) []Figure {
	var all []Figure
	if filled, unfilled := p.gauge("learned_shapes/filled"), p.gauge("learned_shapes/unfilled"); filled+unfilled > 0 {
		all = []Figure{{"Key shapes that are filled", "count", number(filled)}, {"Not filled", "count", number(unfilled)}}
	}
	if load := p.gauge("learned_load_seconds"); load > 0 {
		all = append(all, Figure{"Usual load", "seconds", number(load)})
	}
	acts := append([]measure{counted("Held", "holds_total/filled", "holds_total/lapsed"), counted("Early nils", "refreshes_total"),
		counted("Fills dropped", "voided_fills_total")}, skipReasons...)
	return append(all, slices.DeleteFunc(figures(p, acts), func(f Figure) bool { return f.Value == 0 })...)
}
