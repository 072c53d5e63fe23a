package policy

import "time"

// Rule says what the proxy does for the keys that it covers.
type Rule struct {
	Name   string // unique, valid UTF-8, independent of Index and Line: for metric labels
	Index  int    // in Config.Rules
	Line   int    // in the file
	Prefix string
	Params Params
	DB     int
	Kind   Kind

	TTL           time.Duration
	NegativeTTL   time.Duration // 0: missing rows are not remembered
	Jitter        Jitter
	NegativeValue *string // the answer for a missing row; nil answers nil
	Load          *Load   // nil unless Kind is ReadThrough
}

// Kind is what a rule does.
type Kind int

// The kinds of rule.
const (
	Bypass      Kind = iota + 1 // its keys are relayed untouched
	ReadThrough                 // a miss is loaded from a source
)

func (k Kind) String() string {
	return [...]string{Bypass: "bypass", ReadThrough: "read-through"}[k]
}

// Load says how a read-through rule gets a value.
type Load struct {
	Source *Source
	Query  Query // zero for a Custom source
	As     Shape
}

// Shape is how a query's rows become a value.
type Shape int

// The shapes.
const (
	JSON Shape = iota // one row, as an object
	Rows              // all rows, as an array of objects
	Raw               // the bytes of one row's only column
)

var shapeNames = []string{JSON: "json", Rows: "rows", Raw: "raw"}

func (s Shape) String() string { return shapeNames[s] }

// Args returns the parameters that key holds, in the order of the rule's
// params, or nil if key does not fit the rule. The result does not share memory
// with key.
func (r *Rule) Args(key []byte) []Arg {
	var args []Arg
	if !hasPrefix(key, r.Prefix) || !r.Params.match(key[len(r.Prefix):], &args) {
		return nil
	}
	return args
}

// hasPrefix compares without copying either side.
func hasPrefix(b []byte, prefix string) bool {
	return len(b) >= len(prefix) && string(b[:len(prefix)]) == prefix
}
