package aside

import (
	_ "embed"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/policy"
)

// RecordKind is the kind of companion that lists a key's outstanding nils: those that the application may still answer with a fill.
const RecordKind = "nils"

var (
	//go:embed record.lua
	recordLua string
	//go:embed taint.lua
	taintLua string

	recordDigest = redis.NewScript(recordLua).Hash()
)

// ID names a client's connection, or its host, among those of all proxies.
type ID uint64

// idBits gives an ID the twelve hexadecimal digits that a record has room for.
const idBits = 48

func randomID() ID { return ID(rand.Uint64() >> (64 - idBits)) } //nolint:gosec // It only needs to differ between proxies.

func (id ID) append(b []byte) []byte {
	for shift := idBits - 4; shift >= 0; shift -= 4 {
		b = append(b, "0123456789abcdef"[id>>shift&0xf])
	}
	return b
}

func (id ID) String() string { return string(id.append(nil)) }

func parseID(reply []byte) ID {
	id, _ := strconv.ParseUint(string(resp.Text(reply)), 16, idBits)
	return ID(id)
}

// Terms are what this proxy has learned of a key's shape, as far as the key's record goes by it.
type Terms struct {
	Load       time.Duration // the usual one; 0 if it is not known
	Lease      time.Duration // how long others wait for a nil's fill
	Window     time.Duration // how long a nil is outstanding
	Overlapped bool          // a fill has come while another caller wanted its key
	Drops      bool          // a write may be taken for a fill, and dropped
	Pooled     bool          // a connection may not be one caller's from its nil to its fill
	Merges     bool          // the application makes one load for several nils
}

func (t Terms) json() string {
	var buf [128]byte
	b := strconv.AppendInt(append(buf[:0], `{"load":`...), t.Load.Milliseconds(), 10)
	b = strconv.AppendInt(append(b, `,"lease":`...), t.Lease.Milliseconds(), 10)
	b = strconv.AppendInt(append(b, `,"window":`...), t.Window.Milliseconds(), 10)
	b = strconv.AppendBool(append(b, `,"overlapped":`...), t.Overlapped)
	b = strconv.AppendBool(append(b, `,"drops":`...), t.Drops)
	b = strconv.AppendBool(append(b, `,"pooled":`...), t.Pooled)
	return string(append(strconv.AppendBool(append(b, `,"merges":`...), t.Merges), '}'))
}

// Event is a run of record.lua.
type Event struct {
	Key   []byte
	Name  string
	Terms Terms
	Args  []string
}

// Command runs the script by its digest. If Redis answers NOSCRIPT, nothing has run.
func (e Event) Command() []byte { return e.command("EVALSHA", recordDigest) }

// LoadingCommand is Command with the script's text.
func (e Event) LoadingCommand() []byte { return e.command("EVAL", recordLua) }

func (e Event) command(verb, script string) []byte {
	declared, other := command.Companion(RecordKind, e.Key), string(e.Key)
	if e.Name == "fill" || e.Name == "script" {
		declared, other = other, declared
	}
	return resp.Command(append([]string{verb, script, "1", declared, other, e.Name, e.Terms.json()}, e.Args...)...)
}

// firstNilCommand creates a record in which one reader has the lease, and answers nil if there was none.
// Most misses are the only one of their key, and so need no script.
func firstNilCommand(key []byte, reader Reader, terms Terms) []byte {
	var buf [224]byte
	window := terms.Window.Milliseconds()
	text := strconv.AppendInt(append(buf[:0], `            {"life":`...), window, 10)
	text = strconv.AppendInt(append(text, `,"since":0,"due":`...), terms.Lease.Milliseconds(), 10)
	text = reader.Conn.append(append(text, `,"holder":"`...))
	text = reader.Host.append(append(text, `","host":"`...))
	text = reader.Conn.append(append(text, `","nils":[{"conn":"`...))
	text = reader.Host.append(append(text, `","host":"`...))
	text = append(strconv.AppendInt(append(text, `","at":0,"to":`...), window, 10), "}]}"...)
	return resp.AppendCommand(make([]byte, 0, len(text)+len(key)+96),
		"SET", command.Companion(RecordKind, key), string(text), "NX", "GET", "PX", strconv.FormatInt(window, 10))
}

// taintCommand must run before a delete of key. It tells the record that its nils may be older than the delete.
func taintCommand(key []byte, deleter string) []byte {
	return resp.Command("EVAL", taintLua, "1", command.Companion(RecordKind, key), deleter)
}

// KeepsRecords reports whether a rule has any use for records of outstanding nils.
func KeepsRecords(rule *policy.Rule) bool {
	return rule.Kind == policy.CacheAside && (rule.Hold > 0 || rule.RefreshAhead > 0 || rule.LearnsRefresh || rule.LateFillTTL > 0)
}

// BeforeDelete returns what must run before the proxy itself deletes a key of any cache rule.
func BeforeDelete(rule *policy.Rule, key []byte) (commands [][]byte) {
	if KeepsRecords(rule) {
		commands = append(commands, taintCommand(key, "not a client"))
	}
	if rule.LateFillTTL > 0 {
		commands = append(commands, LateCommand(rule, LateDelete, key))
	}
	return commands
}

// RecordRights returns examples of all that a user needs to keep key's record on its own connection.
func RecordRights(key []byte) [][]byte {
	name, record := string(key), command.Companion(RecordKind, key)
	return [][]byte{
		resp.Multi, resp.Exec, resp.Command("EVAL", "", "1", record), resp.Command("EVALSHA", recordDigest, "1", name),
		resp.Command("GET", record), resp.Command("SET", record, ""), resp.Command("SETRANGE", record, "0", ""),
		resp.Command("EXISTS", record), resp.Command("PTTL", record), resp.Command("PTTL", name), resp.Command("DEL", record, name),
	}
}

// numbers returns the integers in a script's reply. Those that it lacks are zero.
func numbers(fields [][]byte) (all [10]int64) {
	for i, field := range fields[:min(len(fields), len(all))] {
		all[i], _ = resp.Int(field)
	}
	return all
}

func milliseconds(n int64) time.Duration { return time.Duration(n) * time.Millisecond }
