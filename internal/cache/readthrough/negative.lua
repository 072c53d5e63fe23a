-- Drops the companion KEYS[1] if it is a negative entry. Returns 1 if it is a lease.
local held = redis.call('GET', KEYS[1])
if held == 'N' then
  redis.call('DEL', KEYS[1])
  return 0
end
return held and 1 or 0
