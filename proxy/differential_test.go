package proxy_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
	"github.com/cacheproxy/cacheproxy/internal/test/testenv"
)

// Commands whose replies depend on nothing but the commands before them. K is a key, V a value, N a small number, C a channel.
var commandShapes = []string{
	"GET K", "GET K", "GET K", "SET K V", "SET K V", "set K V NX", "SET K V GET", "GETDEL K", "GETEX K PERSIST",
	"APPEND K V", "STRLEN K", "INCR K", "INCRBYFLOAT K 0.5",
	"MGET K K K", "MSET K V K V", "MSETNX K V K V", "DEL K K", "UNLINK K", "EXISTS K K", "TYPE K", "RENAME K K",
	"COPY K K DB N", "MOVE K N", "PERSIST K", "EXPIRE K 0",
	"HSET K V V", "HGET K V", "HGETALL K", "HMGET K V V", "HDEL K V", "RPUSH K V V", "LPOP K", "LPOP K N",
	"LRANGE K 0 -1", "SADD K N", "SMEMBERS K", "SORT K ALPHA STORE K",
	"ZADD K N V", "ZSCORE K V", "ZRANGE K 0 -1 WITHSCORES", "ZINCRBY K 1.5 V", "XADD K N-N f V", "XRANGE K - +",
	"XREAD STREAMS K 0", "BLPOP K 0.001",
	"PING", "PING V", "ECHO V", "DBSIZE", "FLUSHDB", "SWAPDB 1 2", "WAIT 0 0", "KEYS nothing*", "PUBLISH C V",
	"SPUBLISH C V",
	"EVAL return{1,{2,{}},KEYS[1],false} 1 K", "EVAL return(redis.call('incr',KEYS[1])) 1 K",
	"EVALSHA ffffffffffffffffffffffffffffffffffffffff 0", "FCALL none 0",
	"MULTI", "MULTI", "EXEC", "EXEC", "EXEC", "DISCARD", "WATCH K", "UNWATCH", "RESET",
	"SELECT N", "SELECT 99", "SELECT x", "HELLO 2", "HELLO 3", "HELLO 4", "HELLO 3 SETNAME n", "AUTH wrong",
	"AUTH limited pw", "AUTH limited wrong", "HELLO 3 AUTH default x",
	"CLIENT SETNAME V", "CLIENT GETNAME", "CLIENT SETINFO LIB-NAME x", "CLIENT NOSUCH", "CLIENT NO-EVICT ON",
	"ACL WHOAMI",
	"SUBSCRIBE C", "UNSUBSCRIBE C", "PSUBSCRIBE C", "PUNSUBSCRIBE C", "SSUBSCRIBE C", "SUNSUBSCRIBE C",
	"NOSUCH V", "GET", "MSET K V K", "MGET", "SET K V EX 0", "MULTI x", "WATCH", "DISCARD x", "EXEC x", "SUBSCRIBE",
	"DEBUG PROTOCOL attrib", "DEBUG PROTOCOL verbatim", "DEBUG PROTOCOL bignum",
}

// These cannot be queued in a transaction, so they come behind a DISCARD.
var unqueuedShapes = []string{
	"SUBSCRIBE C C C", "UNSUBSCRIBE", "UNSUBSCRIBE C C", "PUNSUBSCRIBE", "SUNSUBSCRIBE", "REPLCONF ACK 0",
	"CLIENT REPLY SKIP;GET K", "CLIENT REPLY OFF;INCR K;NOSUCH;CLIENT REPLY ON",
}

// shapesFor leaves out what the reference server itself answers unreliably in a pipeline.
func shapesFor(t *testing.T, reference *testenv.Redis) []string {
	server := reference.Client().Info(t.Context(), "server").Val()
	return slices.DeleteFunc(slices.Clone(commandShapes), func(shape string) bool {
		if strings.Contains(server, "valkey_version:") {
			return strings.HasPrefix(shape, "BLPOP") // 9.1 can stall on what is behind one that times out.
		}
		return strings.Contains(server, "redis_version:8") && shape == "AUTH limited wrong" // 8.8 can drop the reply.
	})
}

func randomCommands(random *rand.Rand, shapes []string) (raw []byte) {
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	lines := []string{pick(shapes...)}
	switch random.IntN(40) {
	case 0:
		return []byte(pick("*0\r\n", "\r\n", "*-1\r\n", "ECHO \"a\\x00 b\"\r\n", "set k1 'x y'\n"))
	case 1, 2:
		lines = strings.Split("DISCARD;"+pick(unqueuedShapes...), ";")
	}
	for _, line := range lines {
		args := strings.Fields(line)
		for i, arg := range args {
			switch arg {
			case "K":
				args[i] = pick("k1", "k2", "k3", "{k}4", "")
			case "V":
				args[i] = pick("1", "a", "b", "message", "subscribe", "\r\n+OK\r\n", "", strings.Repeat("v", 60))
			case "C":
				args[i] = pick("c1", "c2", "c*")
			default:
				args[i] = strings.ReplaceAll(arg, "N-N", pick("1-1", "2-1", "3-1"))
				if arg == "N" {
					args[i] = pick("0", "1", "2")
				}
			}
		}
		raw = resp.AppendCommand(raw, args...)
	}
	return raw
}

// arbitrary matches what differs between any two servers: the id in HELLO's reply, and what follows
// the order of a randomly seeded hash table. That is which channel is dropped, or which pattern is served, first.
var arbitrary = regexp.MustCompile(`(id\r\n:)\d+|((?:unsubscribe|pmessage)\r\n\$2\r\nc).`)

// marker gets a reply in every state, since its arguments are wrong, and leaves a shared connection shared.
var marker = resp.Command("GETRANGE")

// play sends raw in random pieces, or whole if random is nil. It returns every byte up to the reply to a closing marker.
func play(t *testing.T, conn *proxytest.Conn, raw []byte, random *rand.Rand) string {
	raw = slices.Concat(raw, marker)
	for len(raw) > 0 {
		n := len(raw)
		if random != nil {
			n = 1 + random.IntN(n)
		}
		conn.SendRaw(string(raw[:n]))
		raw = raw[n:]
	}
	var got []byte
	for !bytes.Contains(got, []byte("'getrange' command")) {
		frame, err := conn.Frame()
		if err != nil {
			t.Errorf("after %q: %v", got, err)
			break
		}
		got = append(got, frame...)
	}
	return string(arbitrary.ReplaceAll(got, []byte("$1$2")))
}

var limitedUser = strings.Fields("--user limited on >pw ~k1 ~k2 &c1 +@all -hgetall")

// compare plays rounds of random pipelines on a proxy and on a plain Redis. pieces cuts them up, unless it is nil.
func compare(t *testing.T, p *proxytest.Proxy, reference *testenv.Redis, shapes []string, rounds int, random, pieces *rand.Rand) {
	var proxied, direct [4]*proxytest.Conn
	for round := range rounds {
		// A new connection now and then, so that shared ones stay in play.
		at := random.IntN(len(direct))
		if direct[at] == nil || random.IntN(4) == 0 {
			if direct[at] != nil {
				for _, old := range []*proxytest.Conn{proxied[at], direct[at]} {
					play(t, old, resp.Command("RESET"), pieces)
					_ = old.Close()
				}
			}
			proxied[at], direct[at] = p.Dial(), proxytest.Dial(t, reference.Addr)
		}
		var raw []byte
		for range 1 + random.IntN(12) {
			raw = append(raw, randomCommands(random, shapes)...)
		}
		if bytes.Contains(raw, []byte("MULTI")) {
			raw = resp.AppendCommand(raw, "EXEC") // The marker would abort it.
		}
		if got, want := play(t, proxied[at], raw, pieces), play(t, direct[at], raw, pieces); got != want {
			t.Fatalf("round %d: sent\n%q\ngot\n%q\nwant\n%q", round, raw, got, want)
		}
	}
}

func TestRandomCommandsGiveTheSameBytesAsRedis_redisVersions(t *testing.T) {
	t.Parallel()
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			// Every other run has a rule, for keys that are never used.
			p, _ := relay(t, []string{"", "rules: [{prefix: 'cached:'}]"}[seed%2], limitedUser...)
			reference, random := testenv.NewRedis(t, limitedUser...), rand.New(rand.NewPCG(seed, 0))
			compare(t, p, reference, shapesFor(t, reference), 300, random, random)
		})
	}
}

// These give TTLs as points in time, so that both servers must show the very same.
var deadlineShapes = []string{
	"SET K V PXAT 4000000000123", "SET K V NX EXAT 4000000001", "SET K V KEEPTTL", "EXPIREAT K 4000000002", "GETEX K PXAT 4000000003456",
	"PEXPIRETIME K", "PEXPIRETIME K", "GET K", "GET K", "MGET K K", "KEYS [^k{]*",
}

// Each pipeline is sent whole: on a connection that has a key's lease, a SET that follows a held GET later may be another caller's fill.
func TestRandomCommandsUnderAnEmptyPrefixGiveTheSameBytesAsRedis_redisVersions(t *testing.T) {
	t.Parallel()
	// Shapes that wait in vain are soon paused, so the runs are many and short.
	for seed := range uint64(16) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			p, _ := relay(t, `rules: [{prefix: ""}]`, limitedUser...)
			reference := testenv.NewRedis(t, limitedUser...)
			shapes := slices.DeleteFunc(shapesFor(t, reference), func(shape string) bool { return shape == "DBSIZE" })
			compare(t, p, reference, slices.Concat(shapes, deadlineShapes, deadlineShapes), 150, rand.New(rand.NewPCG(seed, 1)), nil)
			if p.Metric("cacheproxy_misses_total") == 0 {
				t.Error("no read fell under the rule")
			}
		})
	}
}

func TestAClientHearsNothingOfTheProxysOwnKeys_redisVersions(t *testing.T) {
	t.Parallel()
	for _, rules := range []string{"", `rules: [{prefix: ""}]`} {
		p, _ := relay(t, rules, "--notify-keyspace-events", "KEg$")
		tracker, listener, c := p.Dial(), p.Dial(), p.Dial()
		tracker.Do("HELLO 3")
		tracker.Must("CLIENT TRACKING ON BCAST", "OK")
		redirected, inRESP2 := p.Dial(), p.Dial()
		inRESP2.Must("CLIENT TRACKING ON BCAST REDIRECT "+redirected.Do("CLIENT ID"), "OK")
		redirected.Do("SUBSCRIBE __redis__:invalidate")
		listener.Do("PSUBSCRIBE __key*")
		for _, key := range []string{"a", "b"} {
			c.Must("GET "+key, "nil")
			c.Must("SET "+key+" v", "OK")
			tracker.Expect(">[invalidate [" + key + "]]")
			redirected.Expect("[message __redis__:invalidate [" + key + "]]")
			listener.Expect("[pmessage __key* __keyspace@0__:"+key+" set]", "[pmessage __key* __keyevent@0__:set "+key+"]")
		}
		tracker.Must("PING", "PONG")
		listener.Must("PING", "[pong ]")
	}
}
