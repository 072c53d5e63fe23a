// Package feature is the contract between the server, which relays commands,
// and the features, which step in for some of them.
package feature

import (
	"hash/maphash"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Feature is one thing that the proxy does beyond relaying.
type Feature interface {
	// Configure puts rules in force. It is called before the first Handle.
	Configure(cfg *policy.Config, sources *source.Set)
	// Handle sees each command of an admitted client, on that client's
	// goroutine. It reports whether it has answered, by calling exactly one of
	// Reply, Relay, RelayScreened, Defer and Queue. To decline it must not allocate or lock.
	Handle(c Client, cmd *Command) bool
	// Close ends background work. The clients are gone by then, and Redis is still there.
	Close()
}

// Check is the state of one thing that the proxy depends on.
type Check struct {
	Name string
	Err  error
	// Warning names a risk that does not stop the proxy from working. It is mostly empty.
	Warning string
}

// Env is what a feature is built from.
type Env struct {
	Redis   *upstream.Redis
	ACL     *acl.Checker
	Log     *slog.Logger
	Metrics prometheus.Registerer
}

// Command is a client's command. Its bytes are valid until Handle returns.
type Command struct {
	Raw  []byte
	Args [][]byte
	// Spec chooses the connection for Relay and Do. A feature sets it for a command that it adds.
	Spec *command.Spec
	// Draw is for choosing commands by chance. Its high bits are spread evenly over any regular series of them.
	Draw uint64
}

// State is what a client's connection is in the middle of.
type State uint8

// A client in any of these states has a private connection.
const (
	InMulti State = 1 << iota
	Watching
	Tracking
)

// Client is a client's connection. Its methods are for the goroutine that
// runs Handle, except those that say otherwise.
type Client interface {
	// Seat is a number that no other client has. Any goroutine may ask.
	Seat() int
	// Gone is closed when the client has left or is being disconnected. Any goroutine may ask.
	Gone() <-chan struct{}
	// Identity never changes: a client that does gets a new one.
	Identity() *upstream.Identity
	State() State
	// Arrived is when the command was read or, inside MULTI, when that was.
	Arrived() time.Time
	// Upcoming guesses the keys of the commands that were read behind this one, so that
	// memory can be fetched for all at once. It names each once, and is valid until Handle returns.
	Upcoming() [][]byte
	// Replaced reports whether an earlier step of the open transaction has key among its Replaces.
	Replaced(key Key) bool

	// Reply answers the command. Inside MULTI the reply must be an error, and aborts the transaction.
	Reply(reply []byte)
	// Relay answers the command with Redis's reply to a request. It is not for use inside MULTI.
	Relay(request Request)
	// RelayScreened is Relay with cmd.Raw for Raw and Note, which nobody may change
	// afterwards. It costs less where most replies pass.
	RelayScreened(cmd *Command, screen Screen, key Key)
	// Defer leaves the command to be answered later, while those behind it run. It is not for use inside MULTI.
	Defer() Call
	// Queue adds the command to the client's transaction.
	Queue(step Step)

	// Do runs commands as the client, after its earlier ones and before its
	// later ones, and returns their replies. They may form one MULTI … EXEC.
	// It is not for use inside MULTI.
	Do(commands ...[]byte) [][]byte
	// Settle waits until Redis has answered all that the client has sent. It fails if a
	// write was lost meanwhile, and the command must then change nothing by any other way.
	Settle() error
	// AwaitKey waits until the client's earlier requests with that Key have their final replies.
	AwaitKey(key Key)
	// Writing reports whether a command that may change key is still unanswered.
	Writing(key []byte) bool
	// Overtake tells the client's unfinished requests with that Key that a write
	// has followed them. With filling, the write is the one that they may be
	// held for, unless the client sent them together with it.
	Overtake(key Key, filling bool)
	// Doom makes the client's next EXEC fail with reply, unless it calls off its WATCH first.
	Doom(reply []byte)
}

// Request is what Relay sends.
type Request struct {
	Raw []byte
	// Extra is how many commands Raw holds beyond one. Hook must then reduce the replies to one.
	Extra  int
	Hook   Hook   // nil: the reply goes to the client as it is
	Note   []byte // copied, for Call.Note
	Key    Key    // zero if nobody will await this request
	Writes Key    // what it changes, for Client.Writing; zero if nobody will ask
}

// Hook sees Redis's reply before the client does.
type Hook interface {
	// Replied returns the reply for the client, or nil if call.Finish will
	// give it. It runs on an upstream reader and must not block. replies holds
	// one reply for each command, and is valid until it returns.
	Replied(call Call, replies []byte) []byte
}

// Screen is a Hook that can tell at a glance whether it has anything to do.
type Screen interface {
	Hook
	// Passes may be asked before Replied, and like it must not block. If it
	// reports true, the reply goes to the client as it is and Replied is not called.
	Passes(seat int, request, reply []byte) bool
}

// Call is a command whose reply is outstanding. Any one goroutine may use it, until it is finished.
type Call interface {
	Client() Client
	// Identity and State are the client's as they were when it sent the command.
	Identity() *upstream.Identity
	State() State
	Note() []byte
	// Hold is called once, by whoever keeps the reply back by choice.
	Hold() HoldSignals
	// Finish gives the reply. Pushes may follow it in the same bytes.
	Finish(reply []byte)
}

// HoldSignals are closed when something behind a held reply happens.
type HoldSignals struct {
	Delaying  <-chan struct{} // another reply is ready, and waits
	Overtaken <-chan struct{} // the client has written the key, and this read must not see that
}

// Step is a command in a transaction. Its functions may be nil and may block.
// They run at EXEC, side by side with those of other steps, one phase after another.
type Step struct {
	Raw []byte
	// Guards are queued right behind Raw. The client sees nothing of them.
	Guards   [][]byte
	Replaces []Key
	// Load and then Before run before EXEC is sent. An error reply discards the transaction.
	Load, Before func() (failure []byte)
	// After returns the client's reply, given those to Raw and the Guards.
	// They are nil if the transaction did not run, or if its reply was lost.
	// Pushes may follow the reply in the same bytes.
	After func(reply []byte, guards [][]byte) []byte
}

// Key stands for a key in the order of one client's requests.
type Key uint64

// AnyKey matches every Key.
const AnyKey = ^Key(0)

var seed = maphash.MakeSeed()

// KeyOf returns the Key for a key's name. It is never zero.
func KeyOf(name []byte) Key { return Key(maphash.Bytes(seed, name) | 1) }

// Matches reports whether two non-zero keys may be the same.
func (k Key) Matches(other Key) bool { return k == other || k == AnyKey || other == AnyKey }
