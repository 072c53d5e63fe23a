// Package feature is the contract between the server, which relays commands,
// and the features, which step in for some of them.
package feature

import (
	"hash/maphash"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/acl"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/internal/stats"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// Service is a part of the proxy that follows the configuration.
type Service interface {
	// Configure puts rules in force. It is called before any client is served.
	Configure(cfg *policy.Config, sources *source.Set)
	// Close ends background work. The clients are gone by then, and Redis is still there.
	Close()
}

// Feature answers some of the clients' commands, in place of the plain relay.
type Feature interface {
	// Handle is offered each data command, and WATCH, that no earlier feature took, unless the client is a RESP2 subscriber.
	// It runs on the client's goroutine. It reports whether it has answered,
	// by calling exactly one of Reply, Send and Transaction.Queue. To decline it must not allocate or lock.
	Handle(c Client, cmd *Command) bool
}

// Observer sees each command before the features do, and never answers.
type Observer interface {
	Observe(c Client, cmd *Command)
}

// Check is the state of one thing that the proxy depends on.
type Check struct {
	Name string
	Err  error
	// Warning names a risk that does not stop the proxy from working. It is mostly empty.
	Warning string
	// Detail is lines that tell more, such as the entries that are derived from a query.
	Detail string
}

// Env is what a feature is built from.
type Env struct {
	Redis   *upstream.Redis
	ACL     *acl.Checker
	Log     *slog.Logger
	Metrics stats.Metrics
}

// Command is a client's command. Its bytes are valid until Handle returns.
type Command struct {
	Raw  []byte
	Args [][]byte
	// Spec chooses the connection for Send and Do. A feature sets it for a command that the feature adds.
	Spec *command.Spec
	// Arrived is when the command was read. Inside MULTI it is when the MULTI was read.
	Arrived time.Time
	// Draw is a pseudo-random number for sampling commands. Its high bits are evenly spread even over every nth command.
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

// Peer identifies a client.
type Peer struct {
	ID     int             // no other client has it
	Gone   <-chan struct{} // closed when the client has left or is being disconnected
	Closed <-chan struct{} // closed once all that it sent has been answered too
	// Pipeline, in the Peer of a Call, is the same for the commands that the client has sent together.
	Pipeline uint64
	// Left is set once the client has closed its side, or has been cut off. After QUIT or at a shutdown Gone is closed but Left is not
	// set, since the client still reads its replies.
	Left *atomic.Bool
}

// Client is a client's connection. Any goroutine may call Peer. The other methods are for the one that runs Handle.
type Client interface {
	Peer() Peer
	// Identity returns an immutable value. A client that changes its user, database or protocol gets a new one.
	Identity() *upstream.Identity
	State() State

	// Reply answers the command. Inside MULTI the reply must be an error, and aborts the transaction.
	Reply(reply []byte)
	// Send answers the command with Redis's reply to a request. Inside MULTI it queues the request.
	Send(request Request)
	// Do runs commands as the client, after its earlier ones and before its later ones, and
	// returns their replies. They may form one MULTI … EXEC. It is not for use inside MULTI.
	Do(commands ...[]byte) [][]byte
	// Drain waits until Redis has answered all that the client has sent. It fails if a write was lost meanwhile, and the current command
	// must then change nothing, on any connection.
	Drain() error

	Keys() Keys
	Transaction() Transaction
}

// Keys orders a client's reads and writes of one key.
type Keys interface {
	// Await waits until the client's earlier requests with that Key have their final replies.
	Await(key Key)
	// Writing reports whether a command that may change key is still unanswered.
	Writing(key []byte) bool
	// MarkWritten tells the client's unfinished requests with that Key that a write has followed them. filling says that the write may be
	// the fill for which they are held. It does not count as that for requests in the write's own pipeline.
	MarkWritten(key Key, filling bool)
}

// Transaction is a client's open MULTI, or else its next one.
type Transaction interface {
	// Queue is Client.Send inside MULTI, for a command that needs work around EXEC.
	Queue(step Step)
	// Replaced reports whether an earlier step has key among its Replaces.
	Replaced(key Key) bool
	// FailExec makes EXEC fail with err, unless the client calls off its WATCH first.
	FailExec(err error)
}

// Request is what Client.Send sends. Inside MULTI only Raw and Hook count, and the hook
// runs after EXEC, if the transaction ran. It then gets no Call, and may block.
type Request struct {
	Raw []byte
	// Extra is how many commands Raw holds beyond one. Hook must then reduce the replies to one.
	Extra int
	// Commands can be set instead of Raw and Extra. It saves the copy that joining large commands would make.
	Commands [][]byte
	Hook     Hook // nil: the reply goes to the client as it is
	// Filter can be set instead of Raw, Hook and Note to send the client's own command. It costs less than a Hook if most replies pass.
	Filter ReplyFilter
	Note   []byte // copied, for Call.Note
	Key    Key    // zero if nobody will await this request
	Writes Key    // what it changes, for Keys.Writing; zero if nobody will ask
}

// Size returns how many commands the request has, and how many bytes.
func (r *Request) Size() (commands, bytes int) {
	for _, command := range r.Commands {
		bytes += len(command)
	}
	return max(len(r.Commands), 1+r.Extra), bytes + len(r.Raw)
}

// Hook sees Redis's reply before the client does.
type Hook interface {
	// Replied returns the reply for the client, or nil if call.Finish will
	// give it. It runs on an upstream reader and must not block. replies holds
	// one reply for each command, and is valid until it returns.
	Replied(call Call, replies []byte) []byte
}

// Rewrite is a Hook that makes the client's reply out of Redis's at once.
type Rewrite func(reply []byte) []byte

// Replied implements Hook.
func (f Rewrite) Replied(_ Call, reply []byte) []byte { return f(reply) }

// ReplyFilter is a Hook that can tell cheaply whether a reply needs it.
type ReplyFilter interface {
	Hook
	// Passes may be asked before Replied, and like it must not block. If it
	// reports true, the reply goes to the client as it is and Replied is not called.
	Passes(clientID int, request, reply []byte) bool
}

// Call is a command whose reply is outstanding. Any one goroutine may use it, until it is finished.
type Call interface {
	Peer() Peer
	// Identity and State are the client's as they were when it sent the command.
	Identity() *upstream.Identity
	State() State
	Note() []byte
	// Hold says that the reply is delayed on purpose, as for a cache-aside hold. It may be called once.
	Hold() HoldSignals
	// Finish gives the reply. Pushes may follow it in the same bytes.
	Finish(reply []byte)
}

// HoldSignals are closed when a later command of the same client gives a reason to end the hold.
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
	// Load and then Before run before EXEC is sent. An error discards the transaction.
	Load, Before func() error
	// After returns the client's reply, given those to Raw and the Guards.
	// They are nil if the transaction did not run, or if its reply was lost.
	// Pushes may follow the reply in the same bytes.
	After func(reply []byte, guards [][]byte) []byte
}

// Key is the hash of a key's name, by which one client's requests are ordered.
type Key uint64

// AnyKey matches every Key.
const AnyKey = ^Key(0)

var seed = maphash.MakeSeed()

// KeyOf returns the Key for a key's name. It is never zero.
func KeyOf(name []byte) Key { return Key(maphash.Bytes(seed, name) | 1) }

// Matches reports whether two non-zero keys may be the same.
func (k Key) Matches(other Key) bool { return k == other || k == AnyKey || other == AnyKey }
