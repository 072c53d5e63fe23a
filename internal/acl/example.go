package acl

import "strings"

// exampleArguments completes each command that the proxy asks about. KEY stands for the key or channel.
var exampleArguments = map[string]string{
	"GET": "KEY", "SET": "KEY v", "SETNX": "KEY v", "SETRANGE": "KEY 0 v", "INCRBY": "KEY 1", "DECRBY": "KEY 1",
	"DEL": "KEY", "UNLINK": "KEY", "EXISTS": "KEY", "TYPE": "KEY", "RENAME": "KEY KEY",
	"PTTL": "KEY", "PEXPIRE": "KEY 1", "PEXPIREAT": "KEY 1", "PEXPIRETIME": "KEY",
	"LINDEX": "KEY 0", "LLEN": "KEY", "LSET": "KEY 0 v", "LTRIM": "KEY 0 0", "RPUSH": "KEY v",
	"HGET": "KEY f", "HMGET": "KEY f", "HGETALL": "KEY", "HSET": "KEY f v", "HDEL": "KEY f", "HINCRBY": "KEY f 1", "HRANDFIELD": "KEY",
	"XADD": "KEY * f v", "XLEN": "KEY", "XRANGE": "KEY - +", "XDEL": "KEY 0", "ZADD": "KEY 1 m",
	"ZREM": "KEY m", "ZSCORE": "KEY m", "ZRANGEBYLEX": "KEY + -", "ZREMRANGEBYLEX": "KEY + -", "ZRANDMEMBER": "KEY",
	"SCAN": "0", "EVALSHA": "0 0", "WAIT": "0 0", "PUBLISH": "KEY m", "SUBSCRIBE": "KEY",
}

// Example returns a well-formed use of a command, named in upper case, for asking Redis about it.
// A command that the table lacks gets no arguments.
func Example(name, key string) []string {
	words := []string{name}
	for word := range strings.FieldsSeq(exampleArguments[name]) {
		words = append(words, strings.Replace(word, "KEY", key, 1))
	}
	return words
}
