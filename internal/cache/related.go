package cache

import (
	"cmp"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/cache/group"
	"github.com/cacheproxy/cacheproxy/internal/cache/invalidate"
	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/source"
	"github.com/cacheproxy/cacheproxy/policy"
)

// related is what a write means for other keys than its own. It is done after the write, and before its acknowledgement.
type related struct {
	members map[*rule][][]byte // keys that it may store, which their groups must know
	spelled [][]byte           // keys whose other spellings it outdates
	chained [][]byte           // keys with also_invalidate
	expects []int              // the indexes in plan.before of commands for the group index, whose failure must not stop the write
}

const mayIndex = "index "

// addRelated plans the work on groups, spellings and dependents for a key whose value the write may change.
func (p *plan) addRelated(t target, op command.Op) {
	r, related := t.rule, &p.related
	if len(r.AlsoInvalidate) > 0 {
		if related.chained == nil {
			// The client's later commands wait for this, since they may read any of those keys.
			p.elsewhere = append(p.elsewhere, func() error { return p.set.invalidator.Dependents(r.Tasks.Context(), r.DB, related.chained...) })
		}
		related.chained = append(related.chained, t.key)
	}
	if r.groups == nil {
		return
	}
	// A client's write to a cache-aside key changes only that key, as on plain Redis.
	if r.through != nil && r.groups.HasSpellings() {
		related.spelled = append(related.spelled, t.key)
	}
	// Only a whole value creates a read-through key.
	if op == command.Delete || r.through != nil && (op != command.Replace || r.OnWrite == policy.Invalidate) {
		return
	}
	// The key is entered in the index after the write. It is also entered before, in case the proxy dies in between.
	if expect := r.groups.ExpectCommands(t.key); expect != nil {
		for _, entry := range expect {
			related.expects, p.before = append(related.expects, len(p.before)), append(p.before, entry)
		}
		p.onOwn = p.onOwn || !r.allows(p.identity, mayIndex, p.original, r.groups.Rights()...)
		if related.members == nil {
			related.members = map[*rule][][]byte{}
		}
		related.members[r] = append(related.members[r], t.key)
	}
}

// pending reports whether concludeRelated has work to do.
func (r *related) pending() bool { return r.members != nil || r.spelled != nil }

func (p *plan) concludeRelated(reply []byte) (err error) {
	// A full Redis has stored nothing, but the row has changed all the same.
	if !resp.HasCode(reply, "OOM") {
		for r, keys := range p.related.members {
			err = cmp.Or(err, r.groups.AddOrMend(keys...))
		}
	}
	if p.related.spelled != nil {
		err = cmp.Or(err, p.set.invalidator.OtherSpellings(p.set.tasks.Context(), p.identity.DB, p.related.spelled...))
	}
	return err
}

// arrived is addRelated for a key that has come from another database.
func (s *ruleset) arrived(r *rule, key []byte) error {
	err := r.groups.AddOrMend(key)
	if r.through != nil {
		err = cmp.Or(err, s.invalidator.OtherSpellings(r.Tasks.Context(), r.DB, key))
	}
	return cmp.Or(err, s.invalidator.Dependents(r.Tasks.Context(), r.DB, key))
}

// essential returns the replies to a plan's before, less those whose failure does not matter.
func (r *related) essential(replies [][]byte) [][]byte {
	if r.expects == nil {
		return replies
	}
	replies = slices.Clone(replies)
	for _, at := range r.expects {
		replies[at] = nil
	}
	return slices.DeleteFunc(replies, func(reply []byte) bool { return reply == nil })
}

// vetSpellings deletes those of a command's keys that an invalidation may have missed while the index of spellings was not complete.
func (s *ruleset) vetSpellings(c feature.Client, cmd *feature.Command) {
	if !s.indexes.HasSpellings() {
		return
	}
	var doubted map[*rule][][]byte
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.groups.Doubts(cmd.Args[at]) {
			if doubted == nil {
				doubted = map[*rule][][]byte{}
			}
			doubted[r] = append(doubted[r], cmd.Args[at])
		}
	}
	for r, keys := range doubted {
		deleted, _ := r.groups.Vet(r.Tasks.Context(), keys) // If Redis cannot be reached, the client's command fails too.
		for _, key := range deleted {
			r.forget(key)
		}
	}
}

// spellingsName is a made-up key that orders a client's commands. Its writes that have other spellings to invalidate count as writes to this key.
var spellingsName = []byte(command.ReservedPrefix + "spellings")

// order lets a pipelined write be awaited by awaitSpellings. Other writes need not wait for it.
func (r *related) order(request *feature.Request) {
	if r.spelled != nil {
		request.Key, request.Writes = feature.KeyOf(spellingsName), feature.AnyKey
	}
}

// awaitSpellings keeps a read behind the client's earlier writes to other spellings of its key.
func awaitSpellings(c feature.Client) {
	if c.Keys().Writing(spellingsName) {
		c.Keys().Await(feature.KeyOf(spellingsName))
	}
}

// awaitSpellingsOf is awaitSpellings for a write that may use the value of a key, such as GETDEL.
func (s *ruleset) awaitSpellingsOf(c feature.Client, cmd *feature.Command) {
	for at := range cmd.Spec.Keys(cmd.Args) {
		if r := s.match(c.Identity().DB, cmd.Args[at]); r != nil && r.groups.HasSpellings() {
			awaitSpellings(c)
			return
		}
	}
}

// KeyLimit returns the feature that refuses keys which are too long to fold, or to make other keys from. It goes before the Cache.
func (c *Cache) KeyLimit() feature.Feature { return keyLimit{c} }

type keyLimit struct{ cache *Cache }

const longestRelatedKey = 16 << 10

func (l keyLimit) Handle(c feature.Client, cmd *feature.Command) bool {
	if len(cmd.Raw) <= longestRelatedKey {
		return false
	}
	for at := range cmd.Spec.Keys(cmd.Args) {
		if key := cmd.Args[at]; len(key) > longestRelatedKey {
			if r := l.cache.current.Load().match(c.Identity().DB, key); r != nil && (r.groups != nil || len(r.AlsoInvalidate) > 0) {
				c.Reply(resp.Errorf("a key of the rule %s may have %d bytes at most, since the rule has spellings, groups or also_invalidate", r.Name, longestRelatedKey))
				return true
			}
		}
	}
	return false
}

// Upkeep returns the service that looks after the indexes of groups and spellings. It must be configured after the Cache.
func (c *Cache) Upkeep() feature.Service { return &upkeep{cache: c} }

type upkeep struct {
	cache   *Cache
	current *invalidate.Invalidator
	tasks   *feature.Tasks
}

func (u *upkeep) Configure(_ *policy.Config, sources *source.Set) {
	if u.tasks != nil {
		u.cache.tasks.Go(u.tasks.Close) // A reload does not wait for Redis.
	}
	former := u.current
	u.current, u.tasks = u.cache.Invalidator(), feature.NewTasks()
	u.current.Maintain(u.tasks, former, func() group.Judge { return sources.NewJudge() })
}

func (u *upkeep) Close() {
	if u.tasks != nil {
		u.tasks.Close()
	}
}
