package cache

import (
	"bytes"
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/cache/aside"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/upstream"
	"github.com/cacheproxy/cacheproxy/policy"
)

// This file has the commands that concern a whole keyspace.
//
// Frameworks clear a cache by listing its keys and deleting each. That would miss a negative entry and a
// running load, whose keys are absent. So a listing first goes through the companions of the keys that it
// asks for: it drops the negative entries, and lists the keys that are being loaded.
//
// One pass for both would not do. A SCAN could pass a key while it is absent, and its lease once the fill has removed that.

const (
	// For one page of a client's SCAN, the first pass reads up to companionPages pages of companionPageSize keys.
	companionPages, companionPageSize = 10, 1000
	// A cursor of the first pass has this tag in its high bits. It stays below 2^53, which JavaScript needs.
	firstPassTag, cursorBits = 0x1a, 48
	// randomKeyDraws is how often RANDOMKEY is tried before a SCAN looks for a key.
	randomKeyDraws = 20
)

var (
	reservedPrefix = []byte(command.ReservedPrefix)
	typeNames      = map[command.Type]string{command.String: "string", command.Hash: "hash", command.SortedSet: "zset"}
)

// listing is a KEYS, or one page of a SCAN.
type listing struct {
	set      *ruleset
	identity *upstream.Identity
	name     string
	scan     bool
	glob     string
	typeName []byte // nil for any
	pageSize int64
	slot     []string // CLUSTERSCAN's option
	cursor   string   // of the first pass
	loading  [][]byte // the encoded names of the keys that are being loaded
}

// list answers KEYS and SCAN without the proxy's own keys.
func (s *ruleset) list(c feature.Client, cmd *feature.Command) {
	l := &listing{set: s, identity: c.Identity(), name: cmd.Spec.Name, scan: cmd.Spec.Op() == command.ScanKeys}
	raw, firstPass := cmd.Raw, l.parse(cmd)
	if firstPass && l.scan {
		raw = resp.AppendCommand(nil, slices.Concat([][]byte{cmd.Args[0], []byte("0")}, cmd.Args[2:])...)
	}
	if c.State()&feature.InMulti != 0 {
		step := feature.Step{Raw: raw, After: func(reply []byte, _ [][]byte) []byte { return l.Replied(nil, reply) }}
		if firstPass {
			step.Before = func() error { return l.visitCompanions(math.MaxInt) }
		}
		c.Transaction().Queue(step)
		return
	}
	if firstPass {
		if err := c.Drain(); err != nil {
			c.Reply(resp.Error(err))
			return
		}
		if err := l.visitCompanions(companionPages); err != nil {
			c.Reply(resp.Error(err))
			return
		}
		if l.cursor != "0" {
			c.Reply(resp.Array([][]byte{redcon.AppendBulkString(nil, l.cursor), resp.Array(l.loading)}))
			return
		}
	}
	c.Send(feature.Request{Raw: raw, Hook: l})
}

// parse reports whether the command starts or continues a pass through companions.
func (l *listing) parse(cmd *feature.Command) (firstPass bool) {
	args := cmd.Args
	if len(args) < 2 || !l.scan && len(args) > 2 {
		return false
	}
	l.glob, l.cursor, l.pageSize = string(args[1]), "0", companionPageSize
	if l.scan {
		l.glob = "*"
		for at, word := range cmd.Spec.Options(args[:len(args)-1]) {
			switch value := args[at+1]; word {
			case "match":
				l.glob = string(value)
			case "type":
				l.typeName = bytes.Clone(value)
			case "count":
				count, _ := resp.ParseInt(value)
				l.pageSize = max(count, companionPageSize)
			case "slot":
				l.slot = []string{"SLOT", string(value)}
			}
		}
		if cursor, err := strconv.ParseUint(string(args[1]), 10, 64); err != nil || cursor != 0 {
			l.cursor = strconv.FormatUint(cursor&(1<<cursorBits-1), 10)
			return cursor>>cursorBits == firstPassTag
		}
	}
	start := command.GlobPrefix(l.glob)
	return slices.ContainsFunc(l.set.rules, func(r *rule) bool {
		return l.lists(r) && (strings.HasPrefix(r.Prefix, start) || strings.HasPrefix(start, r.Prefix))
	})
}

// lists reports whether the listing includes the rule's keys that are being loaded.
func (l *listing) lists(r *rule) bool {
	return r != nil && (r.through != nil || r.Recomputable) && r.DB == l.identity.DB &&
		(l.typeName == nil || resp.Is(l.typeName, typeNames[cmp.Or(r.valueType, command.String)]))
}

// visitCompanions reads about so many pages of companions. It sets l.cursor to the client's next cursor, or to 0 after the last page.
// It lists them with the client's own command and rights, so Redis has allowed the listing before anything is dropped.
func (l *listing) visitCompanions(pages int) error {
	for glob := command.CompanionGlob(l.glob); ; pages-- {
		request := []string{l.name, glob}
		if l.scan {
			request = append([]string{l.name, l.cursor, "MATCH", glob, "COUNT", strconv.FormatInt(l.pageSize, 10)}, l.slot...)
		}
		names := l.set.redis.Do(*l.identity, resp.Command(request...))[0]
		if resp.IsError(names) {
			return resp.Err(names)
		}
		if l.scan {
			page := resp.Elements(names)
			l.cursor, names = string(resp.Text(page[0])), page[1]
		}
		if err := l.visit(resp.Elements(names)); err != nil || l.cursor == "0" {
			return err
		}
		// A cursor that has no room for the tag cannot be given to the client.
		if cursor, err := strconv.ParseUint(l.cursor, 10, cursorBits); err == nil && pages <= 1 {
			l.cursor = strconv.FormatUint(firstPassTag<<cursorBits|cursor, 10)
			return nil
		}
	}
}

// visit drops the negative entries among a page of companions, and notes the keys that are being loaded.
func (l *listing) visit(names [][]byte) error {
	byRule := map[*rule][][]byte{}
	var recorded [][]byte
	for _, name := range names {
		kind, key, ok := command.CompanionOwner(string(resp.Text(name)))
		switch r := l.set.match(l.identity.DB, key); {
		case !ok || !l.lists(r) || !command.MatchGlob(l.glob, string(key)):
		case r.through != nil && kind == "":
			byRule[r] = append(byRule[r], key)
		case r.aside != nil && kind == aside.RecordKind:
			recorded = append(recorded, key)
		}
	}
	loading, err := aside.Loading(l.set.db(l.identity.DB), recorded)
	if err != nil {
		return err
	}
	for _, key := range loading {
		l.loading = append(l.loading, redcon.AppendBulk(nil, key))
	}
	for r, keys := range byRule {
		leased, err := r.through.DropNegatives(keys...)
		if err != nil {
			return err
		}
		for i, key := range keys {
			if leased[i] {
				l.loading = append(l.loading, redcon.AppendBulk(nil, key))
			} else {
				l.set.recovery.Journal.Note(r.DB, r.Rule, key)
				r.forget(key)
			}
		}
	}
	return nil
}

// Replied takes the proxy's own keys out of a listing, and adds those that are being loaded.
func (l *listing) Replied(_ feature.Call, reply []byte) []byte {
	if reply == nil || resp.IsError(reply) || l.loading == nil && !bytes.Contains(reply, reservedPrefix) {
		return reply
	}
	if !l.scan {
		return l.amend(reply)
	}
	page := resp.Elements(reply)
	return resp.Array([][]byte{page[0], l.amend(page[1])})
}

func (l *listing) amend(names []byte) []byte {
	loading := map[string]bool{}
	for _, name := range l.loading {
		loading[string(name)] = true
	}
	others := slices.DeleteFunc(resp.Elements(names), func(name []byte) bool { return command.IsOwnKey(name) || loading[string(name)] })
	return resp.Array(append(others, l.loading...))
}

// drawKey answers RANDOMKEY without the proxy's own keys, unless it is part of a transaction.
func drawKey(c feature.Client, cmd *feature.Command) bool {
	if c.State()&feature.InMulti != 0 {
		return false
	}
	for range randomKeyDraws {
		if reply := c.Do(cmd.Raw)[0]; !command.IsOwnKey(reply) {
			c.Reply(reply)
			return true
		}
	}
	c.Reply(scanForKey(c))
	return true
}

// scanForKey answers RANDOMKEY in a database in which nearly all keys are the proxy's own, as after many misses.
func scanForKey(c feature.Client) []byte {
	for cursor := "0"; ; {
		page := resp.Elements(c.Do(resp.Command("SCAN", cursor, "COUNT", strconv.Itoa(companionPageSize)))[0])
		if page != nil {
			if keys := slices.DeleteFunc(resp.Elements(page[1]), command.IsOwnKey); len(keys) > 0 {
				return keys[rand.IntN(len(keys))] //nolint:gosec // Redis's own choice is no secret either.
			}
			cursor = string(resp.Text(page[0]))
		}
		if page == nil || cursor == "0" {
			return resp.Null(c.Identity().Protocol)
		}
	}
}

// outdateAll handles a flush or a change of rights, after which no local copy can be trusted. Its reply waits until they are dropped.
func (s *ruleset) outdateAll(c feature.Client, cmd *feature.Command) bool {
	op, db, copies := cmd.Spec.Op(), c.Identity().DB, s.copies.Load()
	if op != command.ChangeRights {
		// A flush removes the companions too, which voids the running loads.
		c.Keys().MarkWritten(feature.AnyKey, false)
		c.Keys().Await(feature.AnyKey)
	}
	if s.empty {
		return false
	}
	done := func(reply []byte, _ [][]byte) []byte {
		if resp.IsRefusal(reply) {
			return reply
		}
		for _, r := range s.config.Rules {
			if r.Kind == policy.ReadThrough && (op == command.Flush || op == command.FlushDatabase && r.DB == db) {
				s.recovery.Journal.NoteFlush(r)
			}
		}
		if copies != nil {
			copies.Flush()
		}
		return reply
	}
	if c.State()&feature.InMulti != 0 {
		c.Transaction().Queue(feature.Step{Raw: cmd.Raw, After: done})
	} else {
		c.Reply(done(c.Do(cmd.Raw)[0], nil))
	}
	return true
}
