-- ARGV[4] units are refilled in each period. To keep to whole numbers the script counts in parts, where one unit is `per` parts. The key
-- holds how many parts were missing from the bucket, at what time, and how many parts a unit had then.
local flow, capacity, cost = tonumber(ARGV[4]), limit * per, units * per
local missing, at, parts = state:match('^bucket (%d+) (%d+) (%d+)$')
missing, at, parts = tonumber(missing) or 0, tonumber(at) or now, tonumber(parts) or per
if parts ~= per then
  missing = math.ceil(missing / parts * per)
end
missing = math.max(math.min(missing, capacity) - math.max(now - at, 0) * flow, 0)
-- If the clock has stepped back, nothing flows until it has caught up.
at = math.max(at, now)

if missing + cost > capacity then
  return {0, math.floor((capacity - missing) / per), at - now + math.ceil((missing + cost - capacity) / flow)}
end
missing = missing + cost
redis.call('SET', key, string.format('bucket %.0f %.0f %.0f', missing, at, per), 'PXAT', at + math.ceil(missing / flow))
return {1, math.floor((capacity - missing) / per), 0}
