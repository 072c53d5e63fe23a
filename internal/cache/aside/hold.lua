-- Keeps a cache-aside key's companion. KEYS: the key, its companion.
-- ARGV: the event, a token, hold, rest (how long after the hold nobody is held), refresh_ahead.
-- Returns {state, milliseconds}. docs/cache-aside.md has the companion's values.
local key, companion, event, token = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local hold, rest, ahead = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local life, lease = redis.call('PTTL', key), redis.call('GET', companion) or ''
local kind, mine = lease:sub(1, 1), lease:sub(-#token) == token

if event == 'miss' then
  if life ~= -2 then
    return {'cached', '0'}
  elseif kind == 'A' and not mine then
    return {'leased', tostring(redis.call('PTTL', companion) - rest)}
  end
  redis.call('SET', companion, 'A' .. token, 'PX', hold + rest)
  return {'granted', tostring(hold)}
elseif event == 'present' then
  return {life == -2 and 'leased' or 'cached', '0'}
elseif event == 'due' then
  if life <= 0 or life > ahead then
    return {'cached', string.format('%d', life)}
  end
  -- An early nil that stays unanswered for half of refresh_ahead is given again.
  local given = tonumber(lease:match('^E(%d+):'))
  if kind == 'F' or given and given - life < ahead / 2 and not mine then
    return {'leased', '0'}
  end
  redis.call('SET', companion, string.format('E%d:%s', life, token), 'PX', life)
  return {'granted', '0'}
end
-- The event is 'claim'.
if kind ~= 'E' then
  return {'leased', '0'}
end
redis.call('SET', companion, 'F', 'KEEPTTL')
return {'granted', '0'}
