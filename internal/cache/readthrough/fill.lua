-- Stores each loaded value whose lease is still there and whose key is unchanged. It follows each.lua.
-- ARGV has for each key its token, its fingerprint when leased, a TTL, a form, and what that takes:
--   SET          the value
--   HSET, ZADD   how many words follow, and those
--   RENAME       nothing, but KEYS has a scratch key behind the companion
--   missing      nothing
-- A result is the entry's deadline, 0 for a missing row, or nil if the lease is void.
local nextArg = 1

-- Redis checks maxmemory only until a script's first write. So the first write must be one that needs memory,
-- and the leases in ended are deleted last.
local ended = {}

local results = each(function(key, companion)
  local token, was, ttl, form, first = ARGV[nextArg], ARGV[nextArg + 1], ARGV[nextArg + 2], ARGV[nextArg + 3], nextArg + 4
  local scratch
  nextArg = first
  if form == 'SET' then
    nextArg = first + 1
  elseif form == 'RENAME' then
    scratch, nextKey = KEYS[nextKey], nextKey + 1
  elseif form ~= 'missing' then
    nextArg = first + 1 + ARGV[first]
  end

  if redis.call('GET', companion) ~= token then
    return false
  end
  ended[#ended + 1] = companion
  if form == 'SET' and was == '' then
    return redis.call('SET', key, ARGV[first], 'PX', ttl, 'NX') and redis.call('PEXPIRETIME', key)
  elseif fingerprint(key) ~= was then
    return false
  end

  if form == 'SET' then
    redis.call('SET', key, ARGV[first], 'PX', ttl)
  elseif form == 'missing' then
    if was ~= '' then
      redis.call('UNLINK', key)
    end
    if ttl ~= '0' then
      redis.call('SET', companion, 'N', 'PX', ttl)
      ended[#ended] = nil
    end
    return 0
  else
    if was ~= '' or scratch then
      redis.call('SET', companion, token, 'KEEPTTL')
      if scratch and redis.call('EXISTS', scratch) == 0 then
        return redis.error_reply('ERR the staged value was evicted')
      end
      redis.call('UNLINK', key)
    end
    if scratch then
      redis.call('RENAME', scratch, key)
    else
      redis.call(form, key, unpack(ARGV, first + 1, nextArg - 1))
    end
    redis.call('PEXPIRE', key, ttl)
  end
  return redis.call('PEXPIRETIME', key)
end)

if #ended > 0 then
  redis.call('DEL', unpack(ended))
end
return results
