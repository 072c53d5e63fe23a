-- Follows a write to the cache-aside key KEYS[1]. ARGV: its companion, refresh_ahead.
-- The companion is not declared, and may fail, so that the write still works while a Cluster moves the slot.
local life = redis.call('PTTL', KEYS[1])
redis.pcall('DEL', ARGV[1])
-- A short-lived entry gets no early nil in the first half of its life, or it would never be hit.
if life > 1 and life < 2 * tonumber(ARGV[2]) then
  redis.pcall('SET', ARGV[1], 'F', 'PX', math.floor(life / 2))
end
return 0
