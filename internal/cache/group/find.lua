#!lua flags=no-writes
-- Returns up to ARGV[3] entries of the shard KEYS[1], from ARGV[1] to ARGV[2], or nil if the shard is not complete.
if not redis.call('ZSCORE', KEYS[1], '!complete') then
  return nil
end
return redis.call('ZRANGEBYLEX', KEYS[1], ARGV[1], ARGV[2], 'LIMIT', 0, ARGV[3])
