-- What an application without the proxy would run to sell one unit.
if tonumber(redis.call('GET', KEYS[1])) < 1 then
  return false
end
return redis.call('DECR', KEYS[1])
