#!lua flags=allow-oom
-- Reads or writes a feed's mark, the hash KEYS[1]. ARGV: its TTL, the group if it has none and, to write,
-- the follower that it must name, the count that it must have reached, the new follower, the position.
-- Returns {group, follower, count, position}, or nil if the mark is not as expected.
local mark = KEYS[1]

if ARGV[3] then
  local group, follower, count = unpack(redis.call('HMGET', mark, 'group', 'follower', 'count'))
  if group ~= ARGV[2] or follower ~= ARGV[3] or tonumber(count) < tonumber(ARGV[4]) then
    return nil
  end
  redis.call('HSET', mark, 'follower', ARGV[5], 'position', ARGV[6])
  redis.call('HINCRBY', mark, 'count', 1)
  redis.call('PEXPIRE', mark, ARGV[1])
elseif redis.call('EXISTS', mark) == 0 then
  redis.call('HSET', mark, 'group', ARGV[2], 'follower', '', 'count', 0, 'position', '')
  redis.call('PEXPIRE', mark, ARGV[1])
end
return redis.call('HMGET', mark, 'group', 'follower', 'count', 'position')
