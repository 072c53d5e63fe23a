-- Follows a cache-aside key's outstanding misses, in a hash that holds `misses` and, after a delete that one of
-- them may predate, `until`. ARGV: the key, the hash, the event, how long a fill can take, late_fill_ttl.
-- Only the one of the two that the event needs is declared, so that this also runs while a Cluster moves their slot.
local key, record, event = ARGV[1], ARGV[2], ARGV[3]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local misses = tonumber(redis.pcall('HGET', record, 'misses')) or 0

if event == 'miss' then
  redis.call('HINCRBY', record, 'misses', 1)
  redis.call('PEXPIRE', record, ARGV[4])
elseif event == 'delete' then
  if misses > 0 then
    -- Out of memory, the late fill is refused too, and the delete must go ahead.
    redis.pcall('HSET', record, 'until', string.format('%d', now + redis.call('PTTL', record)))
  end
else
  local late = (tonumber(redis.pcall('HGET', record, 'until')) or 0) > now
  if late then
    redis.call('PEXPIRE', key, ARGV[5], 'LT')
  end
  -- The fill may have used the last of the memory, and has been stored all the same.
  if event == 'fill' and misses > 0 and redis.pcall('HINCRBY', record, 'misses', -1) == 0 and not late then
    redis.call('DEL', record)
  end
end
return 0
