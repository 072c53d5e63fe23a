-- ARGV: token, lease TTL, the life below which to refresh (0: lease only an absent key), 1 to return the value.
-- Returns 1 for a lease on an absent key, and otherwise {state, text, life, deadline}.
local token, leaseTTL = ARGV[1], ARGV[2]
local life = redis.call('PTTL', key)
local holder
if life == -2 and ARGV[3] == '0' then
  holder = redis.pcall('SET', companion, token, 'PX', leaseTTL, 'NX', 'GET')
  if not holder then
    return 1
  end
end

local refreshBelow = tonumber(ARGV[3])
local function found(state, text)
  local deadline = state == 'cached' and redis.call('PEXPIRETIME', key) or 0
  return {state, text or '', string.format('%d', life), string.format('%d', deadline)}
end

if refreshBelow > 0 then
  if life < 0 or life > refreshBelow then
    return found('cached')
  end
elseif life ~= -2 then
  return found('cached', ARGV[4] == '1' and redis.call('GET', key))
end

if type(holder) ~= 'string' then
  holder = redis.call('GET', companion)
end
if holder == 'N' and life == -2 then
  life = redis.call('PTTL', companion)
  return found('negative')
elseif holder and holder ~= 'N' and holder ~= token then
  return found('leased', holder)
end
local set = redis.pcall('SET', companion, token, 'PX', leaseTTL)
if type(set) == 'table' and set.err then
  return found('refused', set.err)
end
return found('granted', fingerprint())
