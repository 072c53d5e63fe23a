package command

import (
	"strings"
	"sync"
)

// stateless lists the commands and families with no keys that leave no state on their connection.
var stateless = byName(map[bool]string{true: "acl bgrewriteaof bgsave cluster command config function latency lolwut " +
	"memory object pubsub replicaof script slaveof slowlog swapdb xgroup xinfo " +
	"client|caching client|getredir client|help client|kill client|list client|pause client|trackinginfo client|unblock client|unpause"})

// Builtin returns the table for a server that has not answered COMMAND. What
// it leaves out still works, as an unknown command on a private connection.
var Builtin = sync.OnceValue(func() *Table {
	specs := map[string]*Spec{}
	for name, listed := range meanings() {
		specs[name] = &Spec{Name: name, Flags: listed.Flags, Type: listed.Type, keys: listed.keys}
	}
	for name := range stateless {
		if specs[name] == nil {
			specs[name] = &Spec{Name: name}
		}
	}
	return newTable(specs)
})

// meanings is the one table of what commands do to keys, for Redis up to 8.8 and Valkey up to 9.1.
// A server's reply to COMMAND replaces the flags, types and key positions. The rest is known only here.
var meanings = sync.OnceValue(func() map[string]Spec {
	one := func(at int, access Access) keyRange { return keyRange{access: access, start: at, step: 1} }
	from := func(at int, access Access) keyRange { return keyRange{access: access, start: at, last: -1, step: 1} }
	counted := func(at int, access Access) keyRange {
		return keyRange{access: access, start: at, counted: true, firstAt: 1, step: 1}
	}
	behind := func(keyword string, at int) keyRange {
		return keyRange{access: Overwrites, keyword: keyword, start: at, step: 1}
	}
	streams := func(at int) keyRange { return keyRange{keyword: "streams", start: at, last: -1, step: 1, limit: 2} }
	reads, updates, overwrites := one(1, Reads), one(1, Updates), one(1, Overwrites)
	pairs := keyRange{access: Overwrites, start: 1, last: -1, step: 2}
	allButTimeout := keyRange{access: Updates, start: 1, last: -2, step: 1}
	const read, shrink, grow = Shared, Shared | Write, Shared | Write | Grows

	all := map[string]Spec{}
	add := func(names string, flags Flags, typ Type, m meaning, keys ...keyRange) {
		for name := range strings.FieldsSeq(names) {
			all[name] = Spec{Flags: flags, Type: typ, keys: keys, meaning: m}
		}
	}
	does := func(op Op) meaning { return meaning{op: op} }
	repeatable := func(op Op) meaning { return meaning{op: op, Repeatable: true} }
	withOptions := func(op Op, at int) meaning { return meaning{op: op, optionsAt: at} }
	increment := func(form incrementForm) meaning { return meaning{op: Increment, increment: form} }

	add("get", read, String, repeatable(GetValue), reads)
	add("mget", read, String, repeatable(GetValues), from(1, Reads))
	add("getex", shrink, String, withOptions(GetValue, 2), updates)
	add("strlen getrange", read, String, repeatable(Read), reads)
	add("substr digest getbit bitcount bitpos bitfield_ro", read, String, does(Read), reads)
	add("lcs", read, String, does(Read), keyRange{start: 1, last: 1, step: 1})
	add("set", grow, String, withOptions(Replace, 3), updates)
	add("getset", grow, String, does(Replace), updates)
	add("setnx", grow, String, meaning{op: Replace, ifAbsent: true}, overwrites)
	add("setex", grow, String, meaning{op: Replace, ttl: seconds.named("PSETEX")}, overwrites)
	add("psetex", grow, String, meaning{op: Replace, ttl: milliseconds.named("PSETEX")}, overwrites)
	add("mset", grow, String, does(Replace), pairs)
	add("msetnx", grow, String, meaning{op: Replace, ifAbsent: true}, pairs)
	add("msetex", grow, String, withOptions(Replace, behindKeys), keyRange{access: Overwrites, start: 1, counted: true, firstAt: 1, step: 2})
	add("setrange setbit bitfield", grow, String, does(Modify), updates)
	add("bitop", grow, String, does(Replace), one(2, Overwrites), from(3, Reads))
	add("incr decr", grow, String, increment(incrementForm{result: "GET"}), updates)
	add("incrby decrby incrbyfloat", grow, String, increment(incrementForm{result: "GET", amount: -1, zero: "0"}), updates)
	add("append", grow, String, increment(incrementForm{result: "STRLEN", amount: -1}), updates)
	add("increx", grow, String, meaning{op: Increment, optionsAt: 2, increment: incrementForm{result: "GET", pair: true}}, updates)
	add("getdel", shrink, String, does(Delete), updates)
	add("delex", shrink, String, withOptions(Delete, 2), updates)
	add("delifeq", shrink, String, does(MayDelete), one(1, Removes))

	add("hget", read, Hash, repeatable(GetField), reads)
	add("hmget", read, Hash, repeatable(GetFields), reads)
	add("hgetall", read, Hash, repeatable(GetHash), reads)
	add("hkeys hvals hlen hexists", read, Hash, repeatable(Read), reads)
	add("hstrlen hscan hrandfield httl hpttl hexpiretime hpexpiretime", read, Hash, does(Read), reads)
	add("hgetex", shrink, Hash, withOptions(Read, 2), updates)
	add("hset hmset", grow, Hash, does(SetFields), updates)
	add("hsetex", grow, Hash, withOptions(SetFields, 2), updates)
	add("hsetnx", grow, Hash, does(Modify), updates)
	add("hincrby hincrbyfloat", grow, Hash, increment(incrementForm{result: "HGET", member: 2, amount: -1, zero: "0"}), updates)
	add("hdel hgetdel hpersist", shrink, Hash, does(Modify), updates)
	add("hexpire hpexpire hexpireat hpexpireat", shrink, Hash, does(ExpireFields), updates)

	add("zrank zrevrank", read, SortedSet, repeatable(GetRank), reads)
	add("zscore zmscore zcard zcount zrange zrevrange zrangebyscore zrevrangebyscore", read, SortedSet, repeatable(Read), reads)
	add("zlexcount zrangebylex zrevrangebylex zscan zrandmember sort_ro "+
		"geodist geohash geopos geosearch georadius_ro georadiusbymember_ro", read, SortedSet, does(Read), reads)
	add("zunion zinter zdiff zintercard", read, SortedSet, does(Read), counted(1, Reads))
	add("zunionstore zinterstore zdiffstore", grow, SortedSet, does(Replace), overwrites, counted(2, Reads))
	add("zrangestore geosearchstore", grow, SortedSet, does(Replace), overwrites, one(2, Reads))
	add("georadius", grow, SortedSet, does(Replace), reads, behind("store", 6), behind("storedist", 6))
	add("georadiusbymember", grow, SortedSet, does(Replace), reads, behind("store", 5), behind("storedist", 5))
	add("sort", grow, SortedSet, meaning{op: Replace, HidesKeys: true}, reads, behind("store", -2))
	scored := incrementForm{result: "ZSCORE", member: -1, amount: -2, zero: "0"}
	add("zadd", grow, SortedSet, meaning{op: Modify, optionsAt: 2, increment: scored}, updates)
	add("zincrby", grow, SortedSet, increment(scored), updates)
	add("geoadd", grow, SortedSet, does(Modify), updates)
	add("zrem zpopmin zpopmax zremrangebyrank zremrangebyscore zremrangebylex", shrink, SortedSet, does(Modify), updates)
	add("zmpop", shrink, SortedSet, does(Modify), counted(1, Updates))
	add("bzpopmin bzpopmax", Write|Blocking, SortedSet, does(Modify), allButTimeout)
	add("bzmpop", Write|Blocking, SortedSet, does(Modify), counted(2, Updates))

	add("exists", read, AnyType, does(Exists), from(1, Reads))
	add("ttl pttl expiretime pexpiretime type dump", read, AnyType, does(Read), reads)
	add("touch", read, AnyType, does(Read), from(1, Reads))
	add("object|encoding object|freq object|idletime object|refcount memory|usage", read, AnyType, does(Read), one(2, Reads))
	add("watch ssubscribe sunsubscribe", 0, AnyType, does(Read), from(1, Reads))
	add("spublish", 0, AnyType, does(Read), reads)
	add("keys", read, AnyType, does(ListKeys))
	add("scan", read, AnyType, withOptions(ScanKeys, 2))
	add("clusterscan", read, AnyType, withOptions(ScanKeys, 2), reads)
	add("randomkey", read, AnyType, does(RandomKey))
	add("del unlink", shrink, AnyType, does(Delete), from(1, Removes))
	add("expire", shrink, AnyType, meaning{op: Expire, optionsAt: 3, ttl: seconds.named("PEXPIRE")}, updates)
	add("pexpire", shrink, AnyType, meaning{op: Expire, optionsAt: 3, ttl: milliseconds.named("PEXPIRE")}, updates)
	add("expireat", shrink, AnyType, meaning{op: Expire, optionsAt: 3, ttl: unixSeconds.named("PEXPIREAT")}, updates)
	add("pexpireat", shrink, AnyType, meaning{op: Expire, optionsAt: 3, ttl: unixMilliseconds.named("PEXPIREAT")}, updates)
	add("persist", shrink, AnyType, does(Persist), updates)
	add("restore restore-asking", grow, AnyType, does(Replace), overwrites)
	add("rename", shrink, AnyType, does(Delete), updates, one(2, Overwrites))
	add("renamenx", shrink, AnyType, meaning{op: MayDelete, ifAbsent: true}, updates, one(2, Overwrites))
	add("copy", grow, AnyType, withOptions(Replace, 3), reads, one(2, Overwrites))
	add("move", shrink, AnyType, meaning{op: MayDelete, databaseAt: 2}, updates)
	add("migrate", Write, AnyType, does(MayDelete), one(3, Updates), keyRange{access: Updates, keyword: "keys", start: -2, last: -1, step: 1})
	add("eval evalsha fcall", 0, AnyType, meaning{op: RunScript, HidesKeys: true}, counted(2, Updates))
	add("eval_ro evalsha_ro fcall_ro", 0, AnyType, does(Read), counted(2, Reads))
	add("flushdb", Write, AnyType, does(FlushDatabase))
	add("flushall swapdb cluster|flushslot", Write, AnyType, does(Flush))
	add("trimslots", Write|Opaque, AnyType, does(Flush))
	add("acl|setuser acl|deluser acl|load", 0, AnyType, does(ChangeRights))
	add("function|delete function|flush", Write, AnyType, does(Modify))
	add("function|load function|restore", Write|Grows, AnyType, does(Modify))

	// No rule caches the types below.
	add("llen lindex lrange lpos scard sismember smismember smembers srandmember sscan xlen xrange xrevrange xpending "+
		"arcount arget argetrange argrep arinfo arlastitems arlen armget arnext arop arscan", read, AnyType, does(Read), reads)
	add("sinter sunion sdiff", read, AnyType, does(Read), from(1, Reads))
	add("sintercard", read, AnyType, does(Read), counted(1, Reads))
	add("pfcount", read, AnyType, does(Read), from(1, Updates))
	add("xinfo|consumers xinfo|groups xinfo|stream", read, AnyType, does(Read), one(2, Reads))
	add("xread", Blocking, AnyType, does(Read), streams(1))
	add("xreadgroup", Write|Blocking, AnyType, does(Modify), streams(4))
	add("lpop rpop lrem ltrim srem spop xack xackdel xautoclaim xcfgset xclaim xdel xdelex xnack xtrim "+
		"ardel ardelrange arseek", shrink, AnyType, does(Modify), updates)
	add("lpush rpush lpushx rpushx lset linsert sadd xadd xidmprecord xsetid pfadd "+
		"arinsert armset arring arset", grow, AnyType, does(Modify), updates)
	add("lmove rpoplpush smove", grow, AnyType, does(Modify), updates, one(2, Updates))
	add("lmpop", shrink, AnyType, does(Modify), counted(1, Updates))
	add("sinterstore sunionstore sdiffstore", grow, AnyType, does(Replace), overwrites, from(2, Reads))
	add("pfmerge", grow, AnyType, does(Modify), updates, from(2, Reads))
	add("pfdebug", Write|Grows, AnyType, does(Modify), one(2, Updates))
	add("xgroup|create xgroup|createconsumer", grow, AnyType, does(Modify), one(2, Updates))
	add("xgroup|delconsumer xgroup|destroy xgroup|setid", shrink, AnyType, does(Modify), one(2, Updates))
	add("blpop brpop", Write|Blocking, AnyType, does(Modify), allButTimeout)
	add("blmove brpoplpush", Write|Grows|Blocking, AnyType, does(Modify), updates, one(2, Updates))
	add("blmpop", Write|Blocking, AnyType, does(Modify), counted(2, Updates))
	add("vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vsim", Opaque|Slow, AnyType, does(Read), updates)
	add("vadd", Write|Grows|Opaque|Slow, AnyType, does(Modify), updates)
	add("vrem vsetattr", Write|Opaque|Slow, AnyType, does(Modify), updates)
	return all
})
