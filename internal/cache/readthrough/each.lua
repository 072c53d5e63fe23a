-- The start of acquire.lua and fill.lua. KEYS has each key, and then its companion.

local nextKey = 1
-- The bytes of cached values that this run has read.
local spent = 0

-- Returns the results of step(key, companion, number) for each key. An error is the result of its own step.
-- After 256 KB it stops early, so that Redis can serve others before the rest is sent again.
local function each(step)
  local results, i = {}, 0
  while KEYS[nextKey] and spent < 262144 do
    i, nextKey = i + 1, nextKey + 2
    local ok, result = pcall(step, KEYS[nextKey - 2], KEYS[nextKey - 1], i)
    if not ok and type(result) == 'string' then
      result = redis.error_reply(result)
    end
    results[i] = result
  end
  return results
end

local function read(key)
  local value = redis.call('GET', key) or ''
  spent = spent + #value
  return value
end

-- Returns a text that changes when the entry is replaced by a write that bypasses the proxy.
-- A sorted set may be too large to read, so only its deadline stands for it.
local function fingerprint(key)
  local deadline = redis.call('PEXPIRETIME', key)
  if deadline == -2 then
    return ''
  end
  local kind, content = redis.call('TYPE', key).ok, ''
  if kind == 'string' then
    content = read(key)
  elseif kind == 'hash' then
    content = table.concat(redis.call('HGETALL', key), ' ')
    spent = spent + #content
  end
  return string.format('%d %s', deadline, redis.sha1hex(content))
end

