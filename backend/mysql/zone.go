package mysql

import (
	"context"
	"fmt"
	"sort"
	"strings"
	"sync"
	"time"
)

// zone is a time zone as a list of periods, in order. The server sends a TIMESTAMP in the session's zone, with
// no offset. The zone's name does not tell the offset either: it is usually SYSTEM, or an abbreviation such as CST.
type zone []period

// period is a stretch of time with one offset from UTC. It lasts until the next one starts.
type period struct{ start, offset int64 } // in seconds

// instant converts a local time, which wall holds as if it were UTC.
//
// In the hour that repeats when summer time ends, two instants arrive as the same text, and this takes the first. Only a
// session in UTC could tell them apart, but that would change what NOW() and DATE() give in the user's query.
// So the choice is left to the URL's time_zone.
func (z zone) instant(wall time.Time) time.Time {
	i := sort.Search(len(z)-1, func(i int) bool { return wall.Unix()-z[i].offset < z[i+1].start })
	return wall.Add(-time.Duration(z[i].offset) * time.Second)
}

func (z zone) isUTC() bool { return len(z) == 1 && z[0].offset == 0 }

// zoneCache lets the connections to one source share what one of them has learned.
type zoneCache struct {
	mu   sync.Mutex
	name string
	zone zone
}

func (z *zoneCache) get(ctx context.Context, c *conn, name string) (zone, error) {
	z.mu.Lock()
	defer z.mu.Unlock()
	if z.name != name {
		learned, err := learnZone(ctx, c)
		if err != nil {
			return nil, err
		}
		z.name, z.zone = name, learned
	}
	return z.zone, nil
}

// learnZone asks for the offset every 12 days through the range of TIMESTAMP. Wherever it changes, it asks
// again in steps that are 32 times shorter, down to a second. A zone with one offset takes one query.
func learnZone(ctx context.Context, c *conn) (zone, error) {
	var changes zone // the first sample after each change of offset
	var first period
	starts := []int64{0}
	for width, step := int64(1<<32), int64(1<<20); step > 0 && len(starts) > 0; width, step = step, step/32 {
		var times []int64
		for _, start := range starts {
			for t := start; t <= start+width; t += step {
				times = append(times, t)
			}
		}
		samples, err := askOffsets(ctx, c, times)
		if err != nil {
			return nil, err
		}
		if samples[0].start == 0 {
			first = samples[0]
		}
		starts, changes = nil, nil
		for i, after := range samples[1:] {
			if before := samples[i]; after.start == before.start+step && after.offset != before.offset {
				starts, changes = append(starts, before.start), append(changes, after)
			}
		}
	}
	return append(zone{first}, changes...), nil
}

// askOffsets leaves out the times at the end that are beyond the server's range.
func askOffsets(ctx context.Context, c *conn, times []int64) (samples []period, _ error) {
	sql := []byte("SELECT CONCAT_WS(','")
	for _, t := range times {
		sql = fmt.Appendf(sql, ",FROM_UNIXTIME(%d)", t)
	}
	list, err := c.QueryText(ctx, string(sql)+")")
	if err != nil {
		return nil, err
	}
	for i, text := range strings.Split(list, ",") {
		wall, err := time.Parse(time.DateTime, text)
		if err != nil {
			return nil, fmt.Errorf("cannot learn the server's time zone: set time_zone in the URL: %w", err)
		}
		samples = append(samples, period{times[i], wall.Unix() - times[i]})
	}
	return samples, nil
}
