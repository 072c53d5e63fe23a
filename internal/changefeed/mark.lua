#!lua flags=allow-oom
-- Reads or writes a feed's mark. With only the first two arguments it reads, and creates a blank mark if there is none.
-- Returns {group, follower, count, position}, or nil if a write finds that the mark is not as its follower left it.
-- A write that changes the follower, or restores the mark, also returns Redis's replication ID and number of evictions.
-- The caller passes those back with its later writes.
local mark = KEYS[1]
local ttl, ownGroup, lastFollower, lastCount, newFollower, newPosition, lastReplicationID, lastEvictions = unpack(ARGV)

-- Both results are empty if the user may not run INFO.
local function readInfo()
  local info = redis.pcall('INFO', 'replication', 'stats')
  if type(info) ~= 'string' then
    return '', ''
  end
  return info:match('master_replid:(%x+)') or '', info:match('\nevicted_keys:(%d+)') or ''
end

local replicationID, evictions
if lastFollower then
  local group, follower, count = unpack(redis.call('HMGET', mark, 'group', 'follower', 'count'))
  if group == ownGroup and follower == lastFollower and tonumber(count) >= tonumber(lastCount) then
    if follower ~= newFollower then
      replicationID, evictions = readInfo()
    end
  elseif not group or group == ownGroup and follower == '' then
    -- The mark is gone, or a waiting proxy has put a blank one in its place. It is restored only if Redis has evicted it.
    -- With the same replication ID, Redis has neither restarted nor failed over, and so still has every delete.
    -- If Redis has evicted nothing, somebody has deleted the mark or flushed the database.
    replicationID, evictions = readInfo()
    if replicationID == '' or replicationID ~= lastReplicationID or evictions == lastEvictions then
      return nil
    end
    redis.call('HSET', mark, 'group', ownGroup, 'count', lastCount)
  else
    return nil
  end
  redis.call('HSET', mark, 'follower', newFollower, 'position', newPosition)
  redis.call('HINCRBY', mark, 'count', 1)
  redis.call('PEXPIRE', mark, ttl)
elseif redis.call('EXISTS', mark) == 0 then
  redis.call('HSET', mark, 'group', ownGroup, 'follower', '', 'count', 0, 'position', '')
  redis.call('PEXPIRE', mark, ttl)
end
local reply = redis.call('HMGET', mark, 'group', 'follower', 'count', 'position')
reply[5], reply[6] = replicationID, evictions
return reply
