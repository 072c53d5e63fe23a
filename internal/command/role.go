package command

import "strings"

// Role marks the commands that concern the connection itself, which the server
// must follow and cannot merely relay.
type Role uint8

// Ordinary is the role of every other command.
const (
	Ordinary  Role = iota
	Handshake      // sets or reports only state that the proxy can repeat on another connection
	Stateful       // leaves state that lives and dies with one connection to Redis
	Tracking
	Reply
	Reset
	Quit
	Multi
	Exec
	Discard
	Watch
	Unwatch
	Subscribe // and unsubscribe
	Monitor
	Wait
	ReplConf
	Sync
	LocalOnly // Redis may allow it to local clients only
	Garbled   // its name holds a NUL, so what Redis would run is unpredictable
	HTTP      // a browser was tricked into sending a request here
)

var roles = byName(map[Role]string{
	Handshake: "hello auth select client|setname client|getname client|setinfo client|maint_notifications",
	Stateful: "client|id client|info client|no-evict client|no-touch client|capa client|import-source " +
		"readonly readwrite asking script|debug",
	Tracking:  "client|tracking",
	Reply:     "client|reply",
	Reset:     "reset",
	Quit:      "quit",
	Multi:     "multi",
	Exec:      "exec",
	Discard:   "discard",
	Watch:     "watch",
	Unwatch:   "unwatch",
	Subscribe: "subscribe psubscribe ssubscribe unsubscribe punsubscribe sunsubscribe",
	Monitor:   "monitor",
	Wait:      "wait waitaof",
	ReplConf:  "replconf",
	Sync:      "sync psync",
	LocalOnly: "debug module config|set",
	HTTP:      "post host:",
})

// extraFlags holds what COMMAND does not say.
var extraFlags = byName(map[Flags]string{
	Shared: "ping echo info time dbsize scan keys randomkey publish spublish lastsave role command " +
		"command|count command|docs command|info config|get script|load script|exists " +
		"cluster|info cluster|nodes cluster|slots cluster|shards cluster|keyslot",
	Shared | Script | Write: "eval evalsha fcall",
	Shared | Script:         "eval_ro evalsha_ro fcall_ro",
	Blocking:                "wait waitaof",
	Slow:                    "save shutdown failover migrate debug flushall flushdb",
})

func byName[T comparable](groups map[T]string) map[string]T {
	all := map[string]T{}
	for value, names := range groups {
		for name := range strings.FieldsSeq(names) {
			all[name] = value
		}
	}
	return all
}
