-- Gives keys new entries in the shard KEYS[1], and removes their earlier ones. It does nothing if the shard is marked !full.
-- ARGV: the shard's life, a stamp, the keys' stems. Returns 0 if Redis is out of memory, and else 1.
if redis.call('ZRANGEBYLEX', KEYS[1], '[!full', '[!full')[1] then
  return 1
end
for i = 3, #ARGV do
  local entry = ARGV[i] .. ARGV[2]
  local added = redis.pcall('ZADD', KEYS[1], 0, entry)
  if type(added) == 'table' then
    return added.err:find('OOM') and 0 or added
  end
  redis.call('ZREMRANGEBYLEX', KEYS[1], '[' .. ARGV[i], '(' .. entry)
  -- A stamp is hexadecimal, so 'g' sorts after every entry with this stem.
  redis.call('ZREMRANGEBYLEX', KEYS[1], '(' .. entry, '(' .. ARGV[i] .. 'g')
end
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
