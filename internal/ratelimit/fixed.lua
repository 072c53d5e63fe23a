-- The key counts the window's units, and expires with it.
local used, left = tonumber(state), redis.call('PTTL', key)
if not used or left == 0 then
  used, left = 0, per
end
-- A counter may have no expiry, if INCR made it, or one from a rule with a longer period. It then expires after this rule's period.
local overlong = left < 0 or left > per
if overlong then
  left = per
end
if used + units <= limit then
  if used > 0 and not overlong then
    redis.call('INCRBY', key, units)
  else
    redis.call('SET', key, used + units, 'PX', left)
  end
  return {1, limit - used - units, 0}
end
if overlong then
  redis.call('PEXPIRE', key, left)
end
return {0, math.max(limit - used, 0), left}
