-- ARGV: the units to take, the most that are admitted at once, the period in milliseconds.
-- The script returns {allowed, remaining, retry_after_ms}.
local key, units, limit, per = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])

-- state is the key's string, or the last entry of its list. A rule's algorithm may change while its keys live, so each algorithm starts
-- afresh on another's state. Any other value belongs to the application, and gives an error.
local state
if redis.call('TYPE', key).ok == 'list' then
  state = redis.call('LINDEX', key, -1)
  if not state:find('^sliding ') then
    return {err = 'WRONGTYPE Operation against a key holding the wrong kind of value'}
  end
else
  state = redis.call('GET', key)
  if state and not state:find('^%d+$') and not state:find('^bucket ') then
    return {err = 'ERR value is not an integer or out of range'}
  end
  state = state or ''
end
