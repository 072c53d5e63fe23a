-- Follows a cache-aside key's outstanding misses. KEYS: the key, the hash that
-- holds `misses` and, after a delete that one of them may predate, `until`.
-- ARGV: the event, how long a fill can take, late_fill_ttl.
local key, record, event = KEYS[1], KEYS[2], ARGV[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local misses = tonumber(redis.call('HGET', record, 'misses')) or 0

if event == 'miss' then
  redis.call('HINCRBY', record, 'misses', 1)
  redis.call('PEXPIRE', record, ARGV[2])
elseif event == 'delete' then
  if misses > 0 then
    -- Out of memory, the late fill is refused too, and the delete must go ahead.
    redis.pcall('HSET', record, 'until', string.format('%d', now + redis.call('PTTL', record)))
  end
else
  local late = (tonumber(redis.call('HGET', record, 'until')) or 0) > now
  if late then
    redis.call('PEXPIRE', key, ARGV[3], 'LT')
  end
  -- The fill may have used the last of the memory, and has been stored all the same.
  if event == 'fill' and misses > 0 and redis.pcall('HINCRBY', record, 'misses', -1) == 0 and not late then
    redis.call('DEL', record)
  end
end
return 0
