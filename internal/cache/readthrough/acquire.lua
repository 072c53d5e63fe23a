-- Finds each key's value, negative entry or lease, or else takes the lease. It follows each.lua.
-- ARGV: the lease TTL, the life below which to refresh (0: lease only an absent key), 1 to return values, and each key's token.
-- A result is 1 for a lease on an absent key, and otherwise {state, text, life, deadline}.
local leaseTTL, refreshBelow, withValue = ARGV[1], tonumber(ARGV[2]), ARGV[3] == '1'

return each(function(key, companion, i)
  local token, life = ARGV[3 + i], redis.call('PTTL', key)
  local holder
  if refreshBelow > 0 then
    if life < 0 or life > refreshBelow then
      return {'cached', '', life, 0}
    end
  elseif life ~= -2 then
    return {'cached', withValue and read(key) or '', life, redis.call('PEXPIRETIME', key)}
  else
    holder = redis.pcall('SET', companion, token, 'PX', leaseTTL, 'NX', 'GET')
    if not holder then
      return 1
    end
  end

  if type(holder) ~= 'string' then
    holder = redis.call('GET', companion)
  end
  if holder == 'N' and life == -2 then
    return {'negative', '', redis.call('PTTL', companion), 0}
  elseif holder and holder ~= 'N' and holder ~= token then
    return {'leased', string.sub(holder, 2), redis.call('PTTL', companion), 0}
  end
  local set = redis.pcall('SET', companion, token, 'PX', leaseTTL)
  if set.err then
    return {'refused', set.err, life, 0}
  end
  return {'granted', fingerprint(key), life, 0}
end)
