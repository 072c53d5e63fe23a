package policy

import "time"

// Lock says how the locks of a rule are held.
type Lock struct {
	TTL      time.Duration // the lease of a lock that asks for none
	MaxHold  time.Duration // a watchdog does not keep a lock longer than this
	Replicas int           // how many replicas must have a lock before it is granted
}

// DefaultLock applies to a lock under no rule.
var DefaultLock = Lock{TTL: 30 * time.Second, MaxHold: 10 * time.Minute}

// Limit admits Rate units in each Per.
type Limit struct {
	Algorithm Algorithm
	Rate      int
	Per       time.Duration // whole milliseconds
	Burst     int           // the most that is admitted at once; Rate, unless a Bucket sets it
}

// Algorithm is how a Limit counts.
type Algorithm int

// The algorithms.
const (
	Sliding Algorithm = iota // no stretch of Per holds more than Rate
	Fixed                    // the count starts again Per after its first unit
	Bucket                   // Burst units, refilled evenly
)

var algorithmNames = []string{Sliding: "sliding", Fixed: "fixed", Bucket: "bucket"}

func (a Algorithm) String() string { return algorithmNames[a] }

// Refill returns the rate as a fraction in lowest terms: units per millis milliseconds.
func (l *Limit) Refill() (units, millis int64) {
	units, millis = int64(l.Rate), l.Per.Milliseconds()
	divisor := units
	for rest := millis; rest != 0; {
		divisor, rest = rest, divisor%rest
	}
	return units / divisor, millis / divisor
}

// Stock says what is kept of the sales of a rule's keys.
type Stock struct {
	RememberIDs time.Duration
	Record      *Record // nil: sales stay in Redis
}

// DefaultStock applies to stock under no rule.
var DefaultStock = Stock{RememberIDs: day}

// Record writes each take and return to SQL.
type Record struct {
	Source *Source // not Custom
	Query  Query   // its parameters are the Record names below, and those of the rule's Params
}

// Record returns how the rule records sales, or nil.
func (r *Rule) Record() *Record {
	if r.Stock == nil {
		return nil
	}
	return r.Stock.Record
}

// The parameters that every Record's query may use.
const (
	RecordEvent = "event"
	RecordKey   = "key"
	RecordOrder = "order"
	RecordUnits = "units"
	RecordAt    = "at"
)
