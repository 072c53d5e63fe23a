package command_test

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	os.Exit(m.Run())
}

func tables(t *testing.T) map[string]*command.Table {
	conn := proxytest.Dial(t, testenv.NewRedis(t).Addr)
	conn.Send("COMMAND")
	reply, _ := conn.Frame()
	served, err := command.Parse(reply)
	if err != nil {
		t.Fatal(err)
	}
	return map[string]*command.Table{"the server's": served, "the built-in": command.Builtin()}
}

func TestKeysAndWhetherTheyAreWritten(t *testing.T) {
	for name, table := range tables(t) {
		for line, want := range map[string]string{
			"gEt a":                         "a",
			"MSET a 1 b 2":                  "a! b!",
			"DEL a b":                       "a! b!",
			"COPY a b":                      "a b!",
			"RENAME a b":                    "a! b!",
			"EVAL s 2 a b c":                "a! b!",
			"EVAL_RO s 1 a b":               "a",
			"EVAL s 0 a":                    "",
			"EVAL s -1 a":                   "",
			"EVAL s 9223372036854775807 a":  "",
			"ZUNIONSTORE d 2 a b WEIGHTS 1": "d! a b",
			"BLPOP a b 0":                   "a! b!",
			"XREAD COUNT 1 STREAMS a b 0 0": "a b",
			"SORT a BY x STORE b":           "a b!",
			"OBJECT ENCODING a":             "a",
			"GET":                           "",
			"PING a":                        "",
			"NEWER a b":                     "a! b!",
		} {
			args := bytes.Fields([]byte(line))
			var keys []string
			for at, access := range table.Lookup(args).Keys(args) {
				keys = append(keys, string(args[at])+map[bool]string{true: "!"}[access != command.Reads])
			}
			if got := strings.Join(keys, " "); got != want {
				t.Errorf("%s table: %s has the keys %q, want %q", name, line, got, want)
			}
		}
	}
}

func TestOnlyHarmlessCommandsAreShared(t *testing.T) {
	for name, table := range tables(t) {
		for shared, lines := range map[bool]string{
			true: "get,set,evalsha,ping,info,scan,publish,script load,config get,hgetall,zadd,xread streams s 0",
			false: "multi,watch,blpop,xread block 0 streams s 0,xreadgroup group streams c Block\x00 0 streams s >,get\x00,wait,subscribe,monitor,select,auth,hello,reset,client id,client reply,client newer," +
				"replconf,psync,debug sleep,config set,script kill,script debug,flushall,readonly,quit,newer,migrate",
		} {
			for line := range strings.SplitSeq(lines, ",") {
				if got := table.Lookup(bytes.Fields([]byte(line))).Is(command.Shared); got != shared {
					t.Errorf("%s table: %s is shared: %v", name, line, got)
				}
			}
		}
	}
}

func TestACompanionIsInItsKeysSlot(t *testing.T) {
	redis := testenv.NewRedis(t, "--cluster-enabled", "yes").Client()
	rapid.Check(t, func(rt *rapid.T) {
		key := rapid.SliceOf(rapid.OneOf(rapid.SampledFrom([]byte("{}{}a")), rapid.Byte())).Draw(rt, "key")
		for _, name := range []string{string(key), command.Companion("", key), command.Companion("late", key)} {
			if slot := redis.ClusterKeySlot(t.Context(), name).Val(); int(slot) != command.Slot(key) {
				rt.Fatalf("Redis puts %q in slot %d, but the key's is %d", name, slot, command.Slot(key))
			}
		}
	})
}

// Other proxies, and later versions, must find the same keys.
func TestCompanionNamesAreFixed(t *testing.T) {
	got := fmt.Sprint(command.Companion("", []byte("user:42")), " ", command.CompanionV1("late", []byte("{0}x")), " ", command.Companion("late", []byte("{0}x")))
	if want := "__cp:{7486}user:42 __cp:late{0}{0}x __cp:late@16of:{0}x"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
