package aside

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cache/store"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Store keeps one rule's records of outstanding nils. Each method sends its keys together, and never twice.
type Store interface {
	// Ask enters readers in the records of the keys that they have missed.
	Ask(questions []Question) []Answer
	// Run returns the script's reply to each event.
	Run(events ...Event) [][]byte
	// NoteLate enters an event in the keys' counts for late_fill_ttl.
	NoteLate(event LateEvent, keys ...[]byte) error
	// Pause returns what the fleet knows of the application's pools, and SetPause replaces it.
	Pause() Pause
	SetPause(Pause)
}

// Mode is what a reader will take for an answer.
type Mode string

// The modes.
const (
	Waits  Mode = "wait" // the value, the lease, or a hold
	Passes Mode = "pass" // the value or nil, now
	IsNil  Mode = "nil"  // nil, whatever is there by now
)

// Reader is one who has missed a key.
type Reader struct {
	Mode       Mode
	Conn, Host ID
}

// Question is about one key. Only its last reader may be one who Waits.
type Question struct {
	Key     []byte
	Terms   Terms
	Readers []Reader
	// First takes the key to have no record, which is cheaper. The answer is a lease for the one reader, or Unknown.
	First bool
}

// State is how a missed key stands.
type State string

// The states. In Lapsed and Deleted every reader of the Question has got nil, and in Leased and Tainted all but one who Waits.
const (
	Unknown State = ""
	Open    State = "open" // nobody has the lease, and there was no reader to take it
	Cached  State = "cached"
	Leased  State = "leased"
	Tainted State = "tainted" // the loads that are running began before a delete, and their fills will be dropped
	Lapsed  State = "lapsed"  // the lease is over, and nils are still outstanding
	Deleted State = "deleted" // what is or will be stored may be older than a delete, so it is not worth waiting for
)

// Answer is a Store's.
type Answer struct {
	Err          error
	Lost         bool // Err is the connection's, and not Redis's
	State        State
	Granted      bool // the lease has just gone to the first reader
	Holder, Host ID
	Age, Left    time.Duration // of the lease
	Unanswered   int           // nils that have expired although another's fill had come
	Full         bool          // the record lists no more nils
	Abandoned    bool          // a holder's connection has closed, and no fill has come since
}

// RedisStore is the Store of a running proxy.
type RedisStore struct {
	DB   store.DB
	Rule *policy.Rule
}

// Ask implements Store.
func (s RedisStore) Ask(questions []Question) []Answer {
	commands, events := make([][]byte, len(questions)), map[int]Event{}
	for i, q := range questions {
		if q.First {
			commands[i] = firstNilCommand(q.Key, q.Readers[0], q.Terms)
			continue
		}
		event := Event{Key: q.Key, Name: "miss", Terms: q.Terms}
		for _, reader := range q.Readers {
			event.Args = append(event.Args, string(reader.Mode), reader.Conn.String(), reader.Host.String())
		}
		events[i], commands[i] = event, event.Command()
	}
	answers := make([]Answer, len(questions))
	for i, reply := range s.do(commands, events) {
		switch {
		case resp.IsError(reply):
			answers[i].Err, answers[i].Lost = resp.Err(reply), resp.IsOwnError(reply)
		case !questions[i].First:
			fields := resp.Elements(reply)
			n := numbers(fields)
			answers[i] = Answer{
				State: State(resp.Text(fields[0])), Granted: n[1] == 1, Holder: parseID(fields[2]), Host: parseID(fields[3]),
				Age: milliseconds(n[4]), Left: milliseconds(n[5]), Unanswered: int(n[6]), Full: n[7] == 1, Abandoned: n[8] == 1,
			}
		case resp.IsNull(reply):
			reader := questions[i].Readers[0]
			answers[i] = Answer{State: Leased, Granted: true, Holder: reader.Conn, Host: reader.Host, Left: questions[i].Terms.Lease}
		}
	}
	return answers
}

// Run implements Store.
func (s RedisStore) Run(all ...Event) [][]byte {
	commands, events := make([][]byte, len(all)), map[int]Event{}
	for i, event := range all {
		events[i], commands[i] = event, event.Command()
	}
	return s.do(commands, events)
}

// do sends commands, and then with the script's text those of the events that Redis did not know it for.
func (s RedisStore) do(commands [][]byte, events map[int]Event) [][]byte {
	replies, _ := s.DB.Do(commands...)
	var again [][]byte
	var places []int
	for i, reply := range replies {
		if resp.HasCode(reply, "NOSCRIPT") {
			again, places = append(again, events[i].LoadingCommand()), append(places, i)
		}
	}
	second, _ := s.DB.Do(again...)
	for i, reply := range second {
		replies[places[i]] = reply
	}
	return replies
}

// NoteLate implements Store.
func (s RedisStore) NoteLate(event LateEvent, keys ...[]byte) error {
	commands := make([][]byte, len(keys))
	for i, key := range keys {
		commands[i] = LateCommand(s.Rule, event, key)
	}
	_, err := s.DB.Do(commands...)
	return err
}

func (s RedisStore) pauseKey() string { return command.ReservedPrefix + "pools:" + s.Rule.Name }

const pauseFormat = "%q %d %d %d"

// Pause implements Store. One that cannot be read is none.
func (s RedisStore) Pause() Pause {
	replies, _ := s.DB.Do(resp.Command("GET", s.pauseKey()))
	var p Pause
	var until, length, suspect int64
	if _, err := fmt.Sscanf(string(resp.Text(replies[0])), pauseFormat, &p.Pool, &until, &length, &suspect); err != nil {
		return Pause{}
	}
	p.Until, p.Length, p.Suspect = time.UnixMilli(until), milliseconds(length), time.UnixMilli(suspect)
	return p
}

// SetPause implements Store. If it fails, each proxy learns for itself.
func (s RedisStore) SetPause(p Pause) {
	text := fmt.Sprintf(pauseFormat, p.Pool, p.Until.UnixMilli(), p.Length.Milliseconds(), p.Suspect.UnixMilli())
	_, _ = s.DB.Do(resp.Command("SET", s.pauseKey(), text, "PX", resp.Millis(p.Length+longestPoolPause)))
}
