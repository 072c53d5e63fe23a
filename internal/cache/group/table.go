package group

import (
	"crypto/sha256"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/policy"
)

// This file has the stored layout, which docs/formats.md describes.

const (
	namePrefix = command.ReservedPrefix + "index:"
	// A table is spread over shardCount sorted sets. With more, each would be smaller, but the eviction of one would be more frequent.
	shardCount = 16
	// hashLength and stampLength are of the hexadecimal texts with which an entry starts and ends.
	hashLength, stampLength = 8, 16
	completeMark            = "!complete"
	fullMark                = "!full"
)

// table divides one rule's keys into sets, in one way.
type table struct {
	rule   *policy.Rule
	cut    cut
	shards [shardCount]string
	verdict
}

// cut says which keys form a set: those whose folds are the same up to the nth separator.
// With bySpelling it is those whose text parameters fold alike.
type cut struct {
	separator byte
	n         int
}

var bySpelling = cut{n: -1}

// cutOf returns the cut that keeps together the keys of any group with these literals.
func cutOf(literals []string) cut {
	last := fold(literals[len(literals)-1])
	// The separator is the last punctuation mark of the last literal, or else its last letter or digit, which makes the set larger if a
	// value holds it too. An s cannot serve, since fold merges it with an s before it.
	usable := func(r rune) bool { return r < 0x80 && r != 's' }
	at := strings.LastIndexFunc(last, func(r rune) bool { return usable(r) && (r < 'a' || r > 'z') && (r < '0' || r > '9') })
	if at < 0 {
		at = strings.LastIndexFunc(last, usable)
	}
	if at < 0 {
		return cut{}
	}
	return cut{last[at], strings.Count(fold(strings.Join(literals, "")), last[at:at+1])}
}

func newTable(rule *policy.Rule, c cut) *table {
	t := &table{rule: rule, cut: c}
	id := sha256.Sum256(fmt.Appendf(nil, "%q %q %d %d", rule.Prefix, rule.Params, c.separator, c.n))
	for i := range t.shards {
		t.shards[i] = fmt.Sprintf("%s%.6x:%x", namePrefix, id[:], i)
	}
	if c == bySpelling {
		t.note = noteFor(t)
	}
	return t
}

// setOf names the set of a key. Given the beginning of a key, it names the set that holds every key with that beginning. It reports false
// if there is no such set.
func (t *table) setOf(key string) (name string, ok bool) {
	if t.cut == bySpelling {
		return string(t.rule.Respell([]byte(key), fold)), true
	}
	folded, end := fold(key), 0
	for range t.cut.n {
		at := strings.IndexByte(folded[end:], t.cut.separator)
		if at < 0 {
			return "", false
		}
		end += at + 1
	}
	return folded[:end], true
}

// locate returns the shard that holds a set, and the text with which its entries start.
func (t *table) locate(set string) (shard, hash string) {
	return t.shardOf(set), fmt.Sprintf("%0*x", hashLength, crc32.ChecksumIEEE([]byte(set)))
}

func (t *table) shardOf(set string) string {
	return t.shards[crc32.ChecksumIEEE([]byte(set))%shardCount]
}

// place returns key's shard and stem. It reports false if the key needs no entry: the table is switched off, the key is in no set, or it
// is the plain spelling, which is its set's name and so can be found without the index.
func (t *table) place(key []byte) (shard, stem string, ok bool) {
	if t.byBytes.Load() {
		return "", "", false
	}
	set, ok := t.setOf(string(key))
	if !ok || t.cut == bySpelling && set == string(key) {
		return "", "", false
	}
	shard, hash := t.locate(set)
	return shard, hash + strconv.Itoa(len(key)) + ":" + string(key), true
}

// newStamp returns the end of a new entry: the time in seconds, and a random number that sets it apart from the key's earlier entries.
func newStamp() string { return fmt.Sprintf("%08x%08x", time.Now().Unix(), rand.Uint32()) }

// keyOf returns the key in a stem.
func keyOf(stem string) []byte {
	_, key, _ := strings.Cut(stem, ":")
	return []byte(key)
}

// parseEntry reports false for a shard's mark.
func parseEntry(entry string) (key []byte, made time.Time, ok bool) {
	if len(entry) < hashLength+stampLength || entry[0] == '!' {
		return nil, time.Time{}, false
	}
	stem, stamp := entry[:len(entry)-stampLength], entry[len(entry)-stampLength:]
	seconds, _ := strconv.ParseInt(stamp[:stampLength/2], 16, 64)
	return keyOf(stem), time.Unix(seconds, 0), true
}
