-- The key lists the window's takes, oldest first. Each entry has the take's time, and the running total of units before and after it.
-- Totals wrap around, so that they stay exact on a key that is never idle.
local wrap = 2 ^ 40
local function parse(text)
  local at, before, after = text:match('^sliding (%d+) (%d+) (%d+)$')
  return at and {at = tonumber(at), before = tonumber(before), after = tonumber(after)}
end
local function entry(i)
  return parse(redis.call('LINDEX', key, i))
end
local last = parse(state)
local length = last and redis.call('LLEN', key) or 0

-- Returns the first index from low on whose entry passes, or length if none does. The steps double before the binary search begins, since
-- the answer is mostly at or near low.
local function search(low, passes)
  local high, step = low, 1
  while high < length and not passes(entry(high)) do
    low, high, step = high + 1, math.min(high + step, length), step * 2
  end
  while low < high do
    local middle = math.floor((low + high) / 2)
    if passes(entry(middle)) then high = middle else low = middle + 1 end
  end
  return low
end

local first = search(0, function(e) return e.at + per > now end)
local used = first < length and (last.after - entry(first).before) % wrap or 0
if used + units > limit then
  local frees = search(first, function(e) return (last.after - e.after) % wrap + units <= limit end)
  return {0, math.max(limit - used, 0), entry(frees).at + per - now}
end

local at, total = math.max(now, last and last.at or 0), last and last.after or 0
local function text(before)
  return string.format('sliding %.0f %.0f %.0f', at, before, (total + units) % wrap)
end
-- Above a limit of 1000, takes that are close together share the entry of the latest, which bounds the list.
local resolution = limit > 1000 and math.ceil(per / 1000) or 1
local writes = {{'RPUSH', key, text(total)}, {'LTRIM', key, first, -1}, {'PEXPIREAT', key, at + per}}
if used > 0 and math.floor(last.at / resolution) == math.floor(at / resolution) then
  writes[1] = {'LSET', key, -1, text(last.before)}
elseif not last and state ~= '' then
  table.insert(writes, 1, {'DEL', key})
end
commit(writes)
return {1, limit - used - units, 0}
