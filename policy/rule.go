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

	TTL           time.Duration // in a CacheAside rule, for fills that bring none; 0 leaves those alone
	NegativeTTL   time.Duration // 0: missing rows are not remembered
	Jitter        Jitter
	NegativeValue *string // the answer for a missing row; nil answers nil
	Load          *Load   // nil unless Kind is ReadThrough

	RefreshAhead time.Duration // a read this close to the entry's end refreshes it; 0: never
	Local        time.Duration // how long the proxy may keep a copy in its own memory; 0: never
	StaleFor     time.Duration // ReadThrough: how long past its life an entry is served
	OnWrite      OnWrite       // ReadThrough
	Audit        time.Duration // ReadThrough: how often the fleet compares one cached key with the source; 0: never

	Recomputable  bool          // CacheAside: no key is a session, lock or counter, so the proxy may drop any key or fill
	Hold          time.Duration // CacheAside: how long readers wait for the first one's fill; 0: never
	MaxLoads      int           // CacheAside: how many loads may run at once over all proxies; 0: any number
	LearnsRefresh bool          // CacheAside: the time to refresh follows from load times; set if Recomputable without refresh_ahead
	LateFillTTL   time.Duration // CacheAside: the life of a fill that may be older than a delete; 0: as any other
	NXIsFill      bool          // CacheAside: no locks live here, so an NX write is a fill

	AlsoInvalidate []KeyTemplate // the placeholders are names from Params
	InvalidateOn   []Trigger
	ExactKeys      bool // keys that differ in case, accents or spaces never show the same row

	Lock  *Lock  // nil unless Kind is Locking
	Limit *Limit // nil unless Kind is Limiting
	Stock *Stock // nil unless Kind is Stocking

	reaches []*Rule // the cache rules that AlsoInvalidate's keys can fall under
}

// OnWrite is what a write does to a read-through key.
type OnWrite int

// The ways to treat a write.
const (
	Store      OnWrite = iota // values and fields are stored, increments refused
	Apply                     // increments are applied too
	Invalidate                // every write deletes the key
)

var onWriteNames = []string{Store: "store", Apply: "apply", Invalidate: "invalidate"}

func (w OnWrite) String() string { return onWriteNames[w] }

// Trigger invalidates a rule's keys when a table changes.
type Trigger struct {
	Source *Source // its driver is Postgres or MySQL
	Table  string  // as in SQL: perhaps with a schema, perhaps in double quotes
	// Key is the changed row's key, with columns as placeholders. nil stands for every key of the rule. A row's values may
	// still give a key that does not fall under the rule.
	Key *KeyTemplate
	// Columns, if not nil, limits which UPDATEs count: those that change one of these columns, or a column of the key.
	Columns []string
	// Lookup, if not nil, is a query whose parameters are columns of the changed row. Key's placeholders are then columns of
	// its result.
	Lookup *Query
	// Query, if not nil, is the SELECT that the rule's values are made of, with parameters from Params. In a Config, a trigger
	// with a Query has only Source and Line set besides. It stands for the triggers that are derived from the query later,
	// which carry the same Query.
	Query *Query
	Line  int // in the file
}

// Kind is what a rule does.
type Kind int

// The kinds of rule.
const (
	Bypass      Kind = iota + 1 // its keys are relayed untouched
	ReadThrough                 // a miss is loaded from a source
	CacheAside                  // the application fills its keys
	Locking                     // its keys are locks
	Limiting                    // its keys are rate limits
	Stocking                    // its keys count stock
)

func (k Kind) String() string {
	return [...]string{
		Bypass: "bypass", ReadThrough: "read-through", CacheAside: "cache-aside",
		Locking: "lock", Limiting: "limit", Stocking: "stock",
	}[k]
}

// Caches reports whether the kind's keys are a cache.
func (k Kind) Caches() bool { return k == ReadThrough || k == CacheAside }

// Load says how a read-through rule gets a value.
type Load struct {
	Source *Source
	Query  Query // zero for a Custom source
	// BatchQuery loads many keys at once, or is nil. It uses the rule's only
	// parameter, an Int or a UUID, once, as the whole of an IN list.
	BatchQuery *Query
	As         Shape // Raw, Hash or ZSet for a Custom source
}

// Shape is how a query's rows become a value.
type Shape int

// The shapes.
const (
	JSON Shape = iota // one row, as an object
	Rows              // all rows, as an array of objects
	Raw               // the bytes of one row's only column
	Hash              // one row, as a Redis hash
	ZSet              // rows of member and score, as a sorted set
)

var shapeNames = []string{JSON: "json", Rows: "rows", Raw: "raw", Hash: "hash", ZSet: "zset"}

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
