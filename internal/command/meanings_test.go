package command_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func words(line string) [][]byte { return bytes.Fields([]byte(strings.ReplaceAll(line, "|", " "))) }

func joined(args [][]byte) string { return string(bytes.Join(args, []byte(" "))) }

func TestTheTableHasEveryWriteAndKeyOfTheServer_redisVersions(t *testing.T) {
	served := tables(t)["the server's"]
	names := testenv.NewRedis(t).Client().CommandList(t.Context(), nil).Val()
	if len(names) < 300 {
		t.Fatalf("the server lists %d commands", len(names))
	}
	// describe shows what a table makes of a command that has every keyword before keys.
	describe := func(table *command.Table, name string) string {
		args := words(name + " 2 2 2 2 2 2 STORE a STOREDIST b KEYS c BLOCK 0 STREAMS d e")
		spec := table.Lookup(args)
		text := fmt.Sprintf("flags %b, type %d, keys", spec.Flags, spec.Type)
		for at, access := range spec.Keys(args) {
			if name == "sinterstore" {
				access = min(access, command.Updates) // Redis 7.0 does not say that it overwrites.
			}
			text += fmt.Sprintf(" %d:%d", at, access)
		}
		return text
	}
	for _, name := range names {
		spec := served.Lookup(words(name))
		if !spec.Is(command.Write) && !spec.HasKeys() {
			continue
		}
		if spec.Op() == command.Unlisted {
			t.Errorf("the table lacks %s", name)
		}
		// Redis 8 refuses SSUBSCRIBE when it is out of memory, which is nothing to a key.
		if got, want := describe(command.Builtin(), name), describe(served, name); got != want && name != "ssubscribe" {
			t.Errorf("%s has %s, but the server says %s", name, got, want)
		}
	}
}

// An option that the table does not know could hide a TTL or a condition.
func TestTheTableKnowsEveryOptionThatItReads_redisVersions(t *testing.T) {
	known := map[string]string{
		"set": "nx xx ifeq ifne ifdeq ifdne get ex px exat pxat keepttl", "msetex": "nx xx ex px exat pxat keepttl",
		"getex": "ex px exat pxat persist", "hgetex": "ex px exat pxat persist fields", "hsetex": "nx xx fnx fxx ex px exat pxat keepttl fields",
		"increx": "byint byfloat saturate lbound ubound ex px exat pxat persist enx", "delex": "ifeq ifne ifdeq ifdne",
		"expire": "nx xx gt lt", "pexpire": "nx xx gt lt", "expireat": "nx xx gt lt", "pexpireat": "nx xx gt lt",
		"zadd": "nx xx gt lt ch incr", "copy": "db replace", "scan": "match count type", "clusterscan": "match count type slot",
		"del": "", "unlink": "", "getdel": "", "setex": "", "psetex": "", "mset": "", "hset": "", "incrby": "", "persist": "",
	}
	conn, seen := proxytest.Dial(t, testenv.NewRedis(t).Addr), 0
	for name, options := range known {
		docs := strings.Fields(strings.NewReplacer("[", "", "]", "").Replace(conn.Do("COMMAND DOCS " + name)))
		for i, word := range docs {
			if word != "token" {
				continue
			}
			if seen++; !slices.Contains(strings.Fields(options), strings.ToLower(docs[i+1])) {
				t.Errorf("%s has the option %s", name, docs[i+1])
			}
		}
	}
	if seen < 40 {
		t.Errorf("the server names only %d options", seen)
	}
}

func TestWhatACommandDoesToItsFirstKey(t *testing.T) {
	for want, lines := range map[command.Op]string{
		command.Read:         "ZRANGE a 0 1,COPY a b,HGETEX a FIELDS 1 ex,HGETEX a PERSIST FIELDS 1 f",
		command.GetValue:     "GET a,GETEX a EX 5",
		command.Replace:      "SET a 1,SET a 1 IFEQ ex,MSETEX 1 a 1 EX 5,ZRANGESTORE a b 0 1",
		command.SetFields:    "HSET a ex 1,HSETEX a FIELDS 1 ex 1,HSETEX a KEEPTTL FIELDS 1 f px",
		command.ExpireFields: "HEXPIRE a 1 FIELDS 1 f,HGETEX a EX 1 FIELDS 1 f,HSETEX a FIELDS 1 f v PX 1",
		command.Modify:       "ZADD a 1 incr,ZADD a inf incr 2 b,HDEL a f",
		command.Increment:    "INCR a,INCREX a EX 5,ZADD a XX INCR 1 m,APPEND a x",
		command.Delete:       "DEL a,GETDEL a,DELEX a,RENAME a b",
		command.MayDelete:    "DELEX a IFEQ x,DELIFEQ a x,EXPIRE a 0,GETEX a PXAT 1,MOVE a 1",
		command.Expire:       "EXPIRE a 5",
		command.Unlisted:     "NEWER a",
	} {
		for line := range strings.SplitSeq(lines, ",") {
			args := words(line)
			spec := command.Builtin().Lookup(args)
			for _, access := range spec.Keys(args) {
				if got := spec.OpOn(args, access); got != want {
					t.Errorf("%s is op %d, want %d", line, got, want)
				}
				break
			}
		}
	}
}

func TestTheLifeThatACommandGives(t *testing.T) {
	for line, want := range map[string]time.Duration{
		"SET a ex": 0, "SET a 1 IFEQ ex": 0, "SET a 1 EX 5 EX 7": 7 * time.Second, "PSETEX a 5 v": 5 * time.Millisecond,
		"MSETEX 2 a ex ex 9 NX PX 4": 4 * time.Millisecond, "MSETEX 2 a 1 ex 9": 0, "MSETEX 9 a 1 ex 9": 0,
		"INCREX a LBOUND 1 EX 3 ENX": 3 * time.Second, "EXPIRE a": 0, "EXPIRE a 9000000000000000": 0,
	} {
		args := words(line)
		expiry, _ := command.Builtin().Lookup(args).Expiry(args)
		if got, _ := expiry.Life(args); got != want {
			t.Errorf("%s gives %v, want %v", line, got, want)
		}
	}
}

func TestAnIncrementIsTakenApart(t *testing.T) {
	for line, want := range map[string]string{
		"DECR a": "GET a; INCRBY a 0; ", "HINCRBY a f 3": "HGET a f; HINCRBY a f 0; ", "APPEND a x": "STRLEN a; APPEND a ; ",
		"ZADD a XX INCR 3 m": "ZSCORE a m; ZADD a XX INCR 0 m; ", "ZINCRBY a": "ZSCORE a a; ZINCRBY a; ",
		"INCREX a": "GET a; INCREX a BYINT 0; 1", "INCREX a UBOUND 3 BYFLOAT 1.5": "GET a; INCREX a BYFLOAT 0; 1.5",
	} {
		args := words(line)
		a := command.Builtin().Lookup(args).Addition(args)
		if got := fmt.Sprintf("%s; %s; %s", joined(a.Result), joined(a.Neutral), a.Amount); got != want {
			t.Errorf("%s gives %q, want %q", line, got, want)
		}
	}
}

func TestAGlobMatchesWhatKEYSLists(t *testing.T) {
	conn := proxytest.Dial(t, testenv.NewRedis(t).Addr)
	names := strings.Fields(`a b c ab ba abc aab a-c ] ^ \ * a* [a] - a\ ?b`)
	for _, name := range names {
		conn.Must("SET "+name+" 1", "OK")
	}
	rapid.Check(t, func(rt *rapid.T) {
		for _, glob := range rapid.SliceOfN(rapid.StringOfN(rapid.SampledFrom([]rune(`abc**?[[]]^-\`)), 0, 6, -1), 20, 20).Draw(rt, "globs") {
			conn.Send("KEYS", glob)
			reply, _ := conn.Frame()
			for _, name := range names {
				listed := slices.ContainsFunc(resp.Elements(reply), func(key []byte) bool { return string(resp.Text(key)) == name })
				if command.MatchGlob(glob, name) != listed || listed && !strings.HasPrefix(name, command.GlobPrefix(glob)) {
					rt.Fatalf("Redis lists %q for %q: %v", name, glob, listed)
				}
			}
		}
	})
}
