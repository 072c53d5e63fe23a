-- The start of acquire.lua and fill.lua. KEYS: the key, its companion.
local key, companion = KEYS[1], KEYS[2]

-- Changes when the entry is replaced behind the proxy's back. A sorted set may
-- be too large to read, so only its deadline stands for it.
local function fingerprint()
  local deadline = redis.call('PEXPIRETIME', key)
  if deadline == -2 then
    return ''
  end
  local kind, content = redis.call('TYPE', key).ok, ''
  if kind == 'string' then
    content = redis.call('GET', key)
  elseif kind == 'hash' then
    content = table.concat(redis.call('HGETALL', key), ' ')
  end
  return string.format('%d %s', deadline, redis.sha1hex(content))
end

