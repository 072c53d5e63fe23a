package policy

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

func (d *ruleDraft) readLock(s *section) {
	d.Lock = new(DefaultLock)
	read(s.get("ttl"), &d.Lock.TTL, parseDuration)
	d.Lock.MaxHold = max(d.Lock.MaxHold, d.Lock.TTL)
	if maxHold := s.get("max_hold"); read(maxHold, &d.Lock.MaxHold, parseDuration) && d.Lock.MaxHold < d.Lock.TTL {
		maxHold.failf("is below ttl: write %v or more, or a shorter ttl", d.Lock.TTL)
	}
	read(s.get("replicas"), &d.Lock.Replicas, intFrom(0))
}

// exactInLua bounds the level of a bucket. Its script counts in whole fractions of a unit, and Lua's numbers are doubles, which
// hold larger integers inexactly.
const exactInLua = 1 << 52

func (d *ruleDraft) readLimit(s *section) {
	l := &Limit{}
	d.Limit = l
	read(s.get("algorithm"), &l.Algorithm, choice[Algorithm](algorithmNames))
	hasRate := read(s.get("rate").required("rate: 100"), &l.Rate, intFrom(1))
	hasPer := read(s.get("per").required("per: 1m"), &l.Per, parseMillis)
	l.Burst = l.Rate
	burst := s.get("burst")
	if l.Algorithm != Bucket {
		burst.refuse("unless algorithm is bucket")
		return
	}
	read(burst, &l.Burst, intFrom(1))
	if !hasRate || !hasPer {
		return
	}
	if _, millis := l.Refill(); int64(l.Burst) > exactInLua/millis {
		s.failf("is a bucket too large to count exactly: write a smaller burst, a rounder rate or a shorter per")
	}
}

func parseMillis(s string) (time.Duration, error) {
	d, err := parseDuration(s)
	if err == nil && d%time.Millisecond != 0 {
		return 0, errors.New("is not a whole number of milliseconds: round it")
	}
	return d, err
}

func (d *ruleDraft) readStock(s *section) {
	d.Stock = new(DefaultStock)
	read(s.get("remember_ids"), &d.Stock.RememberIDs, parseDuration)
	s.get("record").section(d.readRecord)
}

func (d *ruleDraft) readRecord(s *section) {
	r := &Record{}
	d.Stock.Record = r
	source := s.get("source").required("source: shop")
	query := s.get("query").required("query: INSERT INTO sales VALUES (:event, :key, :order, :units) ON CONFLICT DO NOTHING")
	switch {
	case !read(source, &r.Source, d.parseSource), r.Source.Driver == 0:
	case r.Source.Driver == Custom:
		source.failf("is a custom source, which only loads: name a SQL source")
	default:
		read(query, &r.Query, d.parseRecordQuery)
	}
}

var recordNames = []string{RecordEvent, RecordKey, RecordOrder, RecordUnits, RecordAt}

func (d *ruleDraft) parseRecordQuery(sql string) (Query, error) {
	q, err := parseQuery(sql, d.Stock.Record.Source.Driver)
	if err != nil || !d.keysKnown {
		return q, err
	}
	for _, m := range q.marks {
		switch given := slices.Contains(recordNames, m.name); {
		case given && d.Params.has(m.name):
			return q, fmt.Errorf("uses :%s, which is both the sale's and the key's: rename it in params", m.name)
		case !given && !d.Params.has(m.name):
			return q, fmt.Errorf("uses :%s: write %s, or a name from params", m.name, oneOf(recordNames))
		}
	}
	if !slices.ContainsFunc(q.marks, func(m mark) bool { return m.name == RecordEvent }) {
		return q, errors.New("does not use :event, so a sale that is sent twice would count twice: store :event in a unique column, and ignore conflicts")
	}
	return q, nil
}
