package aside

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"strconv"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
)

// RecordKind is the kind of companion that counts a key's outstanding nils: those that the application may still answer with a fill.
const RecordKind = "miss"

var (
	//go:embed record.lua
	recordLua    string
	recordScript = store.NewScript(recordLua)
)

// RecordOf names key's record.
func RecordOf(key []byte) string { return command.Companion(RecordKind, key) }

// recordFields are the fields of a record that Go code reads. Its times are milliseconds since the record's creation.
type recordFields struct {
	Life, NewEnd, OldEnd int64
	Wanted               bool
}

// parseRecord returns the zero value for a key that has no record.
func parseRecord(text []byte) (r recordFields) {
	_ = json.Unmarshal(text, &r)
	return r
}

// Rights returns examples of all that a user needs to run key's events on its own connection.
func Rights(key []byte) [][]byte {
	name, record := string(key), RecordOf(key)
	rights := [][]byte{resp.Multi, resp.Exec, resp.Command("SET", record, ""), resp.Command("EVAL", "", "1", record)}
	for _, k := range []string{name, record} {
		rights = append(rights, resp.Command("EVALSHA", recordScript.Digest, "1", k), resp.Command("EXISTS", k),
			resp.Command("GET", k), resp.Command("PTTL", k), resp.Command("PEXPIRE", k, "1"), resp.Command("DEL", k))
	}
	return rights
}

// eventName names a function in the table events of record.lua, which documents each.
type eventName string

const (
	firstEvent   eventName = "first" // not a function, but a plain command: see appendFirstNil
	missEvent    eventName = "miss"
	dueEvent     eventName = "due"
	loadingEvent eventName = "loading"
	closedEvent  eventName = "closed"
	deletedEvent eventName = "deleted"
	storingEvent eventName = "storing"
	storedEvent  eventName = "stored"
	renewedEvent eventName = "renewed"
	ranEvent     eventName = "ran"
)

// condition is what must hold for an event to have any effect. The script checks it first, and so skips most events cheaply.
type condition string

const (
	always    condition = ""
	hasRecord condition = "record"
	isAbsent  condition = "absence" // of the key
)

// event is something that has happened to a key, with the arguments of its function.
type event struct {
	name    eventName
	needs   condition
	key     []byte
	numbers []int64
}

func flag(on bool) int64 {
	if on {
		return 1
	}
	return 0
}

// addTo adds the event to a run of the script.
func (e *event) addTo(run *store.Run) {
	var buf [128]byte
	if record := command.AppendCompanion(buf[:0], RecordKind, e.key); e.name == storedEvent || e.name == ranEvent || e.name == renewedEvent {
		run.Key(e.key)
		run.Bytes(record)
	} else {
		run.Key(record)
		run.Bytes(e.key)
	}
	call := append(append(append(buf[:0], `["`...), e.name...), '"')
	for _, n := range e.numbers {
		call = strconv.AppendInt(append(call, ','), n, 10)
	}
	run.Text(string(e.needs))
	run.Bytes(append(call, ']'))
}

// appendFirstNil appends a SET NX of the record that the script would store for a lone miss of a key that has none.
// Most misses are of that kind, and the SET costs Redis a fifth as much. e.numbers are the connection, hold, and the nil's life.
func appendFirstNil(raw []byte, e event) []byte {
	var buf [160]byte
	conn, hold, lasts := e.numbers[0], e.numbers[1], e.numbers[2]
	raw = redcon.AppendBulk(append(raw, "*6\r\n$3\r\nSET\r\n"...), command.AppendCompanion(buf[:0], RecordKind, e.key))
	text := strconv.AppendInt(append(buf[:0], `{"new":1,"newAt":0,"since":0,"holder":`...), conn, 10)
	text = strconv.AppendInt(append(text, `,"due":`...), hold, 10)
	text = strconv.AppendInt(append(text, `,"newEnd":`...), lasts, 10)
	text = strconv.AppendInt(append(text, `,"life":`...), lasts, 10)
	raw = redcon.AppendBulk(raw, append(text, '}'))
	return redcon.AppendBulk(append(raw, "$2\r\nNX\r\n$2\r\nPX\r\n"...), strconv.AppendInt(buf[:0], lasts, 10))
}

// state is what the script has found or done.
type state string

const (
	cached    state = "cached"    // the key is there
	granted   state = "granted"   // the first reader has the lease
	regranted state = "regranted" // granted soon after a fill; parseResult turns it into granted with afterFill
	leased    state = "leased"    // another has it, and its fill is worth waiting for
	free      state = "free"      // nobody has the lease, and no reader may take it yet
	ended     state = "ended"     // the load is over
	lapsed    state = "lapsed"    // the lease has ended with no fill
	outdated  state = "outdated"  // a fill may be older than a delete, and will not be dropped
	recorded  state = "recorded"  // the key has a record already, so firstEvent has stored nothing
	dropped   state = "dropped"   // the stored value may be stale, and has been deleted
	wanted    state = "wanted"    // the stored value is kept, and several callers had missed it
)

// result is the script's reply to one event.
type result struct {
	failure []byte // an error reply
	state   state
	life    time.Duration // of a key that is cached or wanted
	// afterFill says that the lease before a granted one did not lapse: it was filled, though the value is gone again.
	afterFill bool

	// These describe another's lease.
	holder    connID
	age, left time.Duration
	repeated  bool // its holder has had its first repeat
}

func parseResult(reply []byte) result {
	if resp.IsError(reply) {
		return result{failure: bytes.Clone(reply)}
	}
	fields := resp.Elements(reply)
	if fields == nil && state(resp.Text(reply)) == regranted {
		return result{state: granted, afterFill: true}
	} else if fields == nil {
		return result{state: state(resp.Text(reply))}
	}
	found := result{state: state(resp.Text(fields[0]))}
	next := func() (n int64) {
		if fields = fields[min(1, len(fields)):]; len(fields) > 0 {
			n, _ = resp.Int(fields[0])
		}
		return n
	}
	milliseconds := func() time.Duration {
		return time.Duration(min(next(), command.LongestTTL.Milliseconds())) * time.Millisecond
	}
	found.life, found.holder, found.age, found.left, found.repeated = milliseconds(), connID(next()), milliseconds(), milliseconds(), next() == 1
	return found
}

// parseFirstNil takes the reply to appendFirstNil's command.
func parseFirstNil(reply []byte) result {
	switch {
	case resp.IsError(reply):
		return parseResult(reply)
	case resp.IsNull(reply):
		return result{state: recorded}
	}
	return result{state: granted}
}

// lost reports whether the connection failed, so that the event may or may not have run.
func (r result) lost() bool { return r.failure != nil && resp.IsOwnError(r.failure) }
