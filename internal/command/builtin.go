package command

import (
	"strings"
	"sync"
)

var stateless = byName(map[bool]string{true: "acl bgrewriteaof bgsave cluster command config function latency lolwut " +
	"memory object pubsub replicaof script slaveof slowlog swapdb xgroup xinfo " +
	"client|caching client|getredir client|help client|kill client|list client|pause client|trackinginfo client|unblock client|unpause"})

// Builtin returns the table for a server that has not answered COMMAND. What
// it leaves out still works, as an unknown command on a private connection.
var Builtin = sync.OnceValue(func() *Table {
	one := func(at int, access Access) keyRange { return keyRange{access: access, start: at, step: 1} }
	all := func(access Access, step int) keyRange {
		return keyRange{access: access, start: 1, last: -1, step: step}
	}
	counted := func(at int, access Access) keyRange {
		return keyRange{access: access, start: at, counted: true, firstAt: 1, step: 1}
	}
	const read, shrink, grow = Shared, Shared | Write, Shared | Write | Grows

	specs := map[string]*Spec{}
	add := func(names string, flags Flags, typ Type, keys ...keyRange) {
		for name := range strings.FieldsSeq(names) {
			specs[name] = &Spec{Name: name, Flags: flags, Type: typ, keys: keys}
		}
	}
	add("get strlen getrange substr getbit bitcount bitpos bitfield_ro", read, String, one(1, Reads))
	add("mget", read, String, all(Reads, 1))
	add("getex getdel", shrink, String, one(1, Updates))
	add("set setnx setex psetex getset append setrange setbit bitfield incr incrby incrbyfloat decr decrby", grow, String, one(1, Updates))
	add("mset msetnx", grow, String, all(Overwrites, 2))

	add("hget hmget hgetall hkeys hvals hlen hexists hstrlen hscan hrandfield", read, Hash, one(1, Reads))
	add("hdel", shrink, Hash, one(1, Updates))
	add("hset hmset hsetnx hincrby hincrbyfloat", grow, Hash, one(1, Updates))

	add("zscore zmscore zrank zrevrank zcard zcount zlexcount zrange zrevrange zrangebyscore zrevrangebyscore "+
		"zrangebylex zrevrangebylex zscan zrandmember", read, SortedSet, one(1, Reads))
	add("zunion zinter zdiff zintercard", read, SortedSet, counted(1, Reads))
	add("zunionstore zinterstore zdiffstore", grow, SortedSet, one(1, Overwrites), counted(2, Reads))
	add("zrem zpopmin zpopmax zremrangebyrank zremrangebyscore zremrangebylex", shrink, SortedSet, one(1, Updates))
	add("zadd zincrby", grow, SortedSet, one(1, Updates))

	add("ttl pttl expiretime pexpiretime type dump object|encoding object|freq object|idletime llen lindex lrange lpos "+
		"scard sismember smismember smembers srandmember sscan xlen xrange xrevrange xpending", read, AnyType, one(1, Reads))
	add("exists touch sinter sunion sdiff", read, AnyType, all(Reads, 1))
	add("spublish", 0, AnyType, one(1, Reads))
	add("watch ssubscribe sunsubscribe", 0, AnyType, all(Reads, 1))
	add("expire pexpire expireat pexpireat persist move lpop rpop lrem ltrim srem spop xack xdel xtrim", shrink, AnyType, one(1, Updates))
	add("lpush rpush lpushx rpushx lset linsert sadd xadd pfadd", grow, AnyType, one(1, Updates))
	add("restore", grow, AnyType, one(1, Overwrites))
	add("del unlink", shrink, AnyType, all(Removes, 1))
	add("rename renamenx", shrink, AnyType, one(1, Updates), one(2, Overwrites))
	add("copy", grow, AnyType, one(1, Reads), one(2, Overwrites))
	add("sort", grow, AnyType)
	add("eval evalsha fcall", 0, AnyType, counted(2, Updates))
	add("eval_ro evalsha_ro fcall_ro", 0, AnyType, counted(2, Reads))
	add("blpop brpop bzpopmin bzpopmax", Write|Blocking, AnyType, keyRange{access: Updates, start: 1, last: -2, step: 1})
	add("blmove brpoplpush", Write|Grows|Blocking, AnyType, one(1, Updates), one(2, Updates))
	add("blmpop bzmpop", Write|Blocking, AnyType, counted(2, Updates))
	add("xread xreadgroup", Blocking, AnyType, keyRange{keyword: "streams", start: 1, last: -1, step: 1, limit: 2})
	add("flushall flushdb swapdb", Write, AnyType)
	for _, name := range []string{"object|encoding", "object|freq", "object|idletime"} {
		specs[name].keys = []keyRange{one(2, Reads)}
	}
	for name := range stateless {
		if specs[name] == nil {
			add(name, 0, AnyType)
		}
	}
	return newTable(specs)
})
