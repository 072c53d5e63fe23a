#!lua flags=no-writes
-- Returns the mark of the shard KEYS[1], which may be empty, and then up to ARGV[3] of its entries, from ARGV[1] to ARGV[2].
local found = redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
table.insert(found, 1, redis.call('ZRANGEBYLEX', KEYS[1], '[!', '("', 'LIMIT', 0, 1)[1] or '')
return found
