package source

import (
	"log/slog"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/backend"
	"github.com/cacheproxy/cacheproxy/policy"
)

const (
	// askPause is how long a server's answer about its identity and whether it is read-only is trusted.
	askPause = time.Second
	// replicaDialPause is the time between two new connections to see where the name leads, for a source that has had no
	// writable server lately and so is probably meant to be a replica.
	replicaDialPause = 5 * time.Second
	// namePatience is how long resolvers may go on giving the old address of a name.
	namePatience = time.Minute
)

// servers is what a source knows of the servers behind its name. Open connections do not follow a name, so:
//
//  1. the primary is made read-only, and the name moves to another server;
//  2. the application changes a row there, and deletes its key;
//  3. a load on an open connection reads the old row, and caches it.
//
// Nothing on the old server tells this from a replica, or from a pause in writing. So a read-only server is used like any
// other until the name leads to a writable one. Then it is left, and what was loaded since it was last writable is outdated.
type servers struct {
	name     string
	log      *slog.Logger
	outdated *mailbox

	mu   sync.Mutex
	byID map[string]*server
	// replicaFrom has a time for each read-only server that has been left. If the name still leads to the server
	// after that time, it is a replica beside the primary, as behind a load balancer, and is not left again.
	replicaFrom                     map[string]time.Time
	unconfirmed                     loadLog
	lastUse, lastDial, lastWritable time.Time
	lastLeft                        time.Time
}

// server is one of the servers behind a source's name. servers.mu guards it.
type server struct {
	conns       int
	asked       time.Time
	confirmed   time.Time // when it was last known to be the right server; earlier loads are not outdated if it is left
	wasWritable bool
	inDoubt     bool // it is read-only, and not known as a replica
	left        bool
}

func newServers(name string, log *slog.Logger, outdated *mailbox) *servers {
	return &servers{name: name, log: log, outdated: outdated, byID: map[string]*server{}, replicaFrom: map[string]time.Time{}}
}

// answered notes what a connection's server has said of itself, to a question sent at the time asked. It returns the server
// that the connection now counts for. former is the connection's last server, or nil for a new connection.
// The two can differ behind a pooler. A writable server makes the source leave those that are in doubt or have no connection.
func (s *servers) answered(former *server, answer backend.Server, asked time.Time) *server {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, at := time.Now(), s.byID[answer.ID]
	if at == nil {
		at = &server{confirmed: asked}
		s.byID[answer.ID] = at
	}
	if at.conns++; former != nil {
		former.conns--
	}
	from, leftBefore := s.replicaFrom[answer.ID]
	if at.asked, at.inDoubt = now, answer.ReadOnly && (!leftBefore || now.Before(from)); !at.inDoubt {
		at.confirmed = asked
	}
	if !answer.ReadOnly {
		at.wasWritable, s.lastWritable = true, now
		delete(s.replicaFrom, answer.ID)
	}

	earliest := now
	for id, other := range s.byID {
		switch {
		case !answer.ReadOnly && at != former && (other.inDoubt || other.conns == 0):
			s.leave(id, now)
		case other.conns == 0 && now.Sub(other.asked) > maxConnectionAge:
			delete(s.byID, id)
		case other.confirmed.Before(earliest):
			earliest = other.confirmed
		}
	}
	s.unconfirmed.dropBefore(earliest)
	return at
}

// leave stops using a server, and reports the unconfirmed loads as outdated. That goes for a server that has merely gone
// too, since it may have been made read-only just before. The caller holds mu.
func (s *servers) leave(id string, now time.Time) {
	old := s.byID[id]
	old.left = true
	delete(s.byID, id)
	outdated := s.unconfirmed.take(now)
	s.outdated.add(outdated)
	if !old.inDoubt {
		return
	}
	s.lastLeft = now
	s.log.Info("the source's name leads to a writable server, so its read-only one is left", "source", s.name, "outdated_keys", len(outdated.Keys))
	if _, leftBefore := s.replicaFrom[id]; !leftBefore {
		s.replicaFrom[id] = now.Add(replicaDialPause)
		if old.wasWritable {
			s.replicaFrom[id] = now.Add(namePatience)
		}
	}
}

// loaded notes the keys of a query that began at the given time, in case its server turns out to have been replaced.
func (s *servers) loaded(rule *policy.Rule, loads []pending, began time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for _, load := range loads {
		if key := (LoadedKey{rule, load.Key}); began.Before(s.lastLeft) {
			s.outdated.add(Outdated{Keys: []LoadedKey{key}})
		} else {
			s.unconfirmed.add(key, now)
		}
	}
}

func (s *servers) used() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastUse = time.Now()
}

func (s *servers) dialing() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastDial = time.Now()
}

func (s *servers) closed(at *server) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at.conns--
}

// state returns a copy, which needs no lock.
func (s *servers) state(at *server) server {
	s.mu.Lock()
	defer s.mu.Unlock()
	return *at
}

// doubts tells the watcher what to do while no load runs: whether to ask the servers about themselves, and whether to open
// a connection to see where the name leads. An idle source needs neither, since its connections are too old to be used again.
func (s *servers) doubts() (ask, dial bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Since(s.lastUse) > maxConnectionAge {
		return false, false
	}
	ask = !s.unconfirmed.isEmpty()
	for _, at := range s.byID {
		dial = dial || at.inDoubt || at.conns == 0 && ask
	}
	return ask, dial && (time.Since(s.lastWritable) < maxConnectionAge || time.Since(s.lastDial) >= replicaDialPause)
}
