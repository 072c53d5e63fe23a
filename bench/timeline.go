package main

import (
	"context"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/wake"
)

// A timeline reads its counter ten times a second, and gives rates over a second.
const (
	readingPause     = 100 * time.Millisecond
	readingsInWindow = 10
)

// point is a value at a time, in seconds.
type point struct{ at, value float64 }

// timeline follows a counter over time.
type timeline struct {
	name   string
	totals []point // what the counter has risen by since the first reading
}

// following is for during. A counter that cannot be read stands still, and one that falls has
// begun again from zero: its server is down, or has restarted.
func (t *timeline) following(counter func() (float64, error)) func(context.Context) error {
	last, err := counter()
	return func(ctx context.Context) error {
		if err != nil {
			return err
		}
		t.totals = []point{{}}
		for began, total := time.Now(), 0.0; ctx.Err() == nil; {
			wake.Sleep(ctx, readingPause)
			if now, err := counter(); err == nil {
				if now < last {
					last = 0
				}
				total, last = total+now-last, now
			}
			t.totals = append(t.totals, point{time.Since(began).Seconds(), total})
		}
		return nil
	}
}

func (t *timeline) total() float64 { return t.totals[len(t.totals)-1].value }

// rates slide, so that a burst does not look smaller for straddling two seconds.
func (t *timeline) rates() (rates []point) {
	for i, now := range t.totals {
		before := t.totals[max(i-readingsInWindow, 0)]
		rates = append(rates, point{now.at, (now.value - before.value) / max(now.at-before.at, 1)})
	}
	return rates
}

func (t *timeline) peak() (highest float64) {
	for _, p := range t.rates() {
		highest = max(highest, p.value)
	}
	return highest
}
