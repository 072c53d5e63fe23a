-- Decides who fills a cache-aside key. KEYS: the key, its companion.
-- ARGV: token, hold, rest (how long after the hold nobody is held), the life below which to refresh (0 for a miss).
-- The companion is "A", or "E" after an early nil, and a token. It lives for the hold and the rest.
-- Returns {state, milliseconds}.
local key, companion = KEYS[1], KEYS[2]
local token, hold, rest, refreshBelow = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])

local life = redis.call('PTTL', key)
if refreshBelow > 0 and (life < 0 or life > refreshBelow) or refreshBelow == 0 and life ~= -2 then
  return {'cached', tostring(life)}
end
local holder = redis.call('GET', companion)
if holder and holder ~= token then
  return {'leased', tostring(redis.call('PTTL', companion) - rest)}
end
redis.call('SET', companion, token, 'PX', hold + rest)
return {'granted', tostring(hold)}
