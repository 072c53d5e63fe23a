-- Where scripts may not call TIME, the time is a key's PEXPIRETIME less its PTTL. A key with no expiry gets one for that instant.
local function clockOfKey(key)
  local deadline, undo = redis.call('PEXPIRETIME', key), nil
  if deadline == -2 then
    redis.call('SET', key, '', 'PX', 1000)
    undo = 'DEL'
  elseif deadline == -1 then
    redis.call('PERSIST', key) -- If this is refused, nothing has changed yet.
    redis.call('PEXPIRE', key, '1000000000000') -- Some versions would send the number as 1e+12.
    undo = 'PERSIST'
  end
  local millis = redis.call('PEXPIRETIME', key) - redis.call('PTTL', key)
  if undo then
    redis.call(undo, key)
  end
  return millis * 1000
end
local time = redis.pcall('TIME')
local micros = time.err and clockOfKey(KEYS[1]) or time[1] * 1e6 + time[2]
local now = math.floor(micros / 1000)
