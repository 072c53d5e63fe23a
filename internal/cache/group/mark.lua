#!lua flags=allow-oom
-- Renews the shard KEYS[1], and returns its mark: !complete, !full, or !building and a token.
-- ARGV: the shard's life, the mark for a shard that has none, the !building mark that is now to become !complete.
local mark = redis.call('ZRANGEBYLEX', KEYS[1], '[!', '("', 'LIMIT', 0, 1)[1]
if mark == '!full' then
  return mark -- It is tried again when it expires.
elseif not mark or mark == ARGV[3] then
  local next = mark and '!complete' or ARGV[2]
  redis.call('ZREMRANGEBYLEX', KEYS[1], '[!', '("')
  redis.call('ZADD', KEYS[1], 0, next)
  mark = next
end
redis.call('PEXPIRE', KEYS[1], ARGV[1])
return mark
