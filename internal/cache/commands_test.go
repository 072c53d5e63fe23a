package cache_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/command"
	"github.com/cacheproxy/cacheproxy/internal/resp"
	"github.com/cacheproxy/cacheproxy/internal/test/proxytest"
)

func TestINCREXIsAnIncrement_redisVersions(t *testing.T) {
	t.Parallel()
	for mode, script := range map[string]string{
		"store": `
			INCREX count:1 EX 60 => -ERR cacheproxy: increx on a read-through key needs on_write: apply*
			GET count:1 => 10`,
		"invalidate": `
			INCREX count:1 EX 60 => [10 1]
			GET count:1 => 10
			INCREX count:1 BYFLOAT 0.5 => [10 0.5]`,
		"apply": `
			INCREX count:1 EX 60 => [10 1]
			GET count:1 => 10
			INCREX count:1 BYINT 5 EX 9000 => [15 5]
			INCREX count:1 PERSIST => [16 1]
			INCREX count:1 EX 5 ENX => [17 1]
			TTL count:1 => 300
			INCREX count:1 UBOUND 17 => [17 0]
			INCREX count:1 EX 60 => [18 1]
			TTL count:1 => 60
			INCREX count:2 BYINT -1 LBOUND 0 => [10 -1]
			INCREX count:3 EX 0 => -ERR invalid expire time*
			INCREX count:3 EX 1 EX 2 => -ERR syntax error
			INCREX count:3 ENX => -ERR ENX*
			INCREX count:3 EX 9000000000000 => [10 1]
			INCREX row:1 => -ERR value is not an integer*
			INCREX count:0 EX 60 => [1 1]
			GET count:0 => nil
			MULTI => OK
			INCREX count:4 BYINT 2 PX 60000 => QUEUED
			GET count:4 => QUEUED
			EXEC => [[10 2] 10]`,
	} {
		t.Run(mode, func(t *testing.T) {
			store := proxytest.Standalone(t)
			needs(t, store, "INCREX")
			p := newShop(t, store, "jitter: 0s", "on_write: "+mode).proxy()
			for _, protocol := range []string{"2", "3"} {
				c := p.Dial()
				c.Pipeline("HELLO "+protocol, "FLUSHALL")
				c.Expect("[*", "OK")
				play(t, c, script)
			}
		})
	}
}

func TestAConditionalDeleteIsADelete_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	s := newShop(t, store)
	s.yaml += "  - {prefix: 'page:', hold: 0, late_fill_ttl: 5s}\n"
	p, tried := s.proxy(), false
	for i, del := range []string{"DELEX %s", "DELEX %s IFEQ old", "DELIFEQ %s old"} {
		if !has(t, store, del) {
			continue
		}
		tried = true
		reader, writer, row, page := p.Dial(), p.Dial(), fmt.Sprint("row:", i+1), fmt.Sprint("page:", i)
		resume := s.pausedRead(reader, "GET "+row)
		s.renew(i + 1)
		writer.Must(fmt.Sprintf(del, row), "0")
		resume()
		reader.Expect("old")
		reader.Must("GET "+row, "new")

		writer.Must("GET "+page, "nil")
		writer.Pipeline(fmt.Sprintf(del, page), "SET "+page+" late EX 9000")
		writer.Expect("0", "OK")
		expectTTL(t, writer, page, 1, 5)
	}
	if !tried {
		t.Skip("the server has no conditional delete")
	}
}

func TestMSETEXIsAWriteWithATTL_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	needs(t, store, "MSETEX")
	s := newShop(t, store, "jitter: 0s", "stale_for: 100s")
	s.yaml += "  - {prefix: 'page:', jitter: 50%}\n"
	c := s.proxy().Dial()
	play(t, c, `
		MSETEX 3 row:1 a row:2 b other c EX 1000 => 1
		TTL row:1 => 1100
		TTL row:2 => 1100
		TTL other => 1000
		MSETEX 1 row:1 x NX EX 9000 => 0
		TTL row:1 => 1100
		MSETEX 2 row:3 a other c => 1
		TTL row:3 => 400
		TTL other => -1
		MSETEX 1 page:lock me NX EX 1000 => 1
		TTL page:lock => 1000`)
	c.Must("MSETEX 50 "+strings.ReplaceAll(numbered("page:", 1, 50), " ", " v ")+" v EX 100000", "1")
	lives := map[string]bool{}
	for key := range strings.FieldsSeq(numbered("page:", 1, 50)) {
		expectTTL(t, c, key, 49_900, 100_000)
		lives[c.Do("TTL "+key)] = true
	}
	if len(lives) < 40 {
		t.Errorf("50 keys have %d different TTLs", len(lives))
	}
}

func TestFieldTTLsLeaveNoFragment_redisVersions(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t)
	needs(t, store, "HSETEX")
	play(t, newShop(t, store, "jitter: 0s").proxy().Dial(), `
		HGETEX hash:1 FIELDS 1 name => [old]
		HSETEX hash:1 FIELDS 1 name mine => 1
		HGETALL hash:1 => [name mine score 10]
		HSETEX hash:1 EX 100 FIELDS 1 name brief => 1
		TTL hash:1 => -2
		HGETEX hash:1 EX 100 FIELDS 1 name => [old]
		TTL hash:1 => -2
		HSETEX hash:2 FIELDS 1 name mine => 1
		TTL hash:2 => -2`)
}

func TestAWriteThatTheTableLacksDeletesItsKey(t *testing.T) {
	t.Parallel()
	store := proxytest.Standalone(t, "--rename-command", "SETEX", "NEWWRITE", "--rename-command", "COMMAND", "")
	var source rows
	play(t, source.start(t, store).Dial(), `
		NEWWRITE row:1 100 part => OK
		GET row:1 => old
		NEWWRITE row:1 100 part => OK
		GET row:1 => old
		NEWWRITE other 100 kept => OK
		GET other => kept`)
}

// Each read is checked against what Redis answers once its keys are cached.
func TestEveryTypedReadLoadsWithoutCOMMAND_redisVersions(t *testing.T) {
	t.Parallel()
	const b, circle = "{t}board:3", " FROMLONLAT 0 0 BYRADIUS 90000 km"
	reads := strings.Split(strings.NewReplacer("$b", b, "$s", "{t}row:1", "$h", "hash:1").Replace(
		"GET $s,GETEX $s,MGET $s,STRLEN $s,GETRANGE $s 0 1,SUBSTR $s 0 1,DIGEST $s,GETBIT $s 1,BITCOUNT $s,BITPOS $s 1,BITFIELD_RO $s GET u8 0,"+
			"LCS $s {t}row:2,BITOP NOT {t}to $s,HGET $h name,HMGET $h name,HGETALL $h,HKEYS $h,HVALS $h,HLEN $h,HEXISTS $h name,HSTRLEN $h name,"+
			"HSCAN $h 0,HRANDFIELD $h 2,HTTL $h FIELDS 1 name,HPTTL $h FIELDS 1 name,HEXPIRETIME $h FIELDS 1 name,HPEXPIRETIME $h FIELDS 1 name,"+
			"ZRANK $b 1,ZREVRANK $b 1,ZSCORE $b 1,ZMSCORE $b 1,ZCARD $b,ZCOUNT $b 0 99,ZLEXCOUNT $b - +,ZRANGE $b 0 1,ZREVRANGE $b 0 1,"+
			"ZRANGEBYSCORE $b 0 99,ZREVRANGEBYSCORE $b 99 0,ZRANGEBYLEX $b - +,ZREVRANGEBYLEX $b + -,ZSCAN $b 0,ZRANDMEMBER {t}board:1,SORT_RO $b,SORT $b,"+
			"ZUNION 2 $b $b,ZINTER 2 $b $b,ZDIFF 2 $b {t}board:1,ZINTERCARD 2 $b $b,ZRANGESTORE {t}to $b 0 1,ZDIFFSTORE {t}to 1 $b,ZINTERSTORE {t}to 1 $b,"+
			"GEOPOS $b 1,GEOHASH $b 1,GEODIST $b 1 2,GEOSEARCH $b"+circle+",GEOSEARCHSTORE {t}to $b"+circle+",GEORADIUS $b 0 0 90000 km,"+
			"GEORADIUS_RO $b 0 0 90000 km,GEORADIUSBYMEMBER $b 1 9 km,GEORADIUSBYMEMBER_RO $b 1 9 km"), ",")
	full := proxytest.Standalone(t)
	for _, name := range full.Direct.CommandList(t.Context(), nil).Val() {
		spec := command.Builtin().Lookup([][]byte{[]byte(name)})
		if spec.Type != command.AnyType && !spec.Is(command.Write) && !strings.Contains(","+strings.Join(reads, ","), ","+strings.ToUpper(name)+" ") {
			t.Errorf("%s is not tried", name)
		}
	}

	s := newShop(t, proxytest.Standalone(t, "--rename-command", "COMMAND", ""))
	c := s.proxy().Dial()
	for _, read := range reads {
		if !has(t, full, read) {
			continue
		}
		c.Must("FLUSHALL", "OK")
		before := s.Count()
		c.Pipeline(read)
		cold, _ := c.Frame()
		loads := s.Count()
		c.Pipeline(read)
		if warm, _ := c.Frame(); string(cold) != string(warm) || resp.IsError(cold) || loads == before || s.Count() != loads {
			t.Errorf("%s: %q after %d queries, then %q after %d", read, cold, loads-before, warm, s.Count()-loads)
		}
	}
}
