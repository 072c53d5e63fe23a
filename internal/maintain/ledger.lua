#!lua flags=allow-oom
-- Keeps the ledger KEYS[1], a hash. Its fields are:
--   "DIGEST PROXY"  until when that proxy counts as loading with that query
--   "owed"          until when entries of another query may live; it changes whenever there may be more of them
--   "sweeper"       the field of the proxy that is replacing those
-- ARGV: this proxy's field, the life of that field, the longest life of an entry, the step, and what its sweep is for, or 0.
-- Returns {1 if a proxy is loading with another query, what is owed if this proxy is to sweep or else 0}.
local ledger, own, life, entryLife, step = KEYS[1], ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]

local function digestOf(field)
  return string.match(field, '^(%x+) ')
end

-- Setting an expiry and reading it back gives Redis's time without the TIME command. A proxy that leaves keeps its field, at 0, so
-- that a proxy with another query finds it expired and knows that a sweep is owed.
redis.call('HSET', ledger, own, 0)
local ends = redis.call('PEXPIRETIME', ledger)
redis.call('PEXPIRE', ledger, entryLife)
local now = redis.call('PEXPIRETIME', ledger) - entryLife
ends = math.max(ends, now + entryLife) -- A former query's entries may live longer.
redis.call('PEXPIREAT', ledger, string.format('%d', ends))
if step == 'leave' then
  return {0, 0}
end
redis.call('HSET', ledger, own, string.format('%d', now + life))

-- If Redis has evicted the ledger, a proxy that is sweeping restores "owed" from its own copy.
local swept = tonumber(ARGV[5])
local owed = tonumber(redis.call('HGET', ledger, 'owed')) or swept
local mixed, owesMore = false, step == 'suspect'
local fields = redis.call('HGETALL', ledger)
for i = 1, #fields, 2 do
  local digest = digestOf(fields[i])
  if digest then
    local differs = digest ~= digestOf(own)
    if tonumber(fields[i + 1]) > now then
      mixed = mixed or differs
    else
      redis.call('HDEL', ledger, fields[i])
      owesMore = owesMore or differs
    end
  end
end

if owesMore then
  owed = math.max(ends, owed + 1)
elseif owed <= now or step == 'settle' and owed == swept then
  owed = 0
end
if owed > 0 then
  redis.call('HSET', ledger, 'owed', string.format('%d', owed))
else
  redis.call('HDEL', ledger, 'owed')
end

local sweeper = redis.call('HGET', ledger, 'sweeper')
if not sweeper or sweeper == own or redis.call('HEXISTS', ledger, sweeper) == 0 then
  if step == 'claim' and owed > 0 and not mixed then
    redis.call('HSET', ledger, 'sweeper', own)
    return {0, owed}
  end
  redis.call('HDEL', ledger, 'sweeper')
end
return {mixed and 1 or 0, 0}
