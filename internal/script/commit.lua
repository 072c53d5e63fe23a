if not redis.acl_check_cmd then
  return {err = 'ERR cacheproxy: this command needs Redis 7 or later'}
end

-- commit makes all the writes or none. Redis rolls nothing back, so the later writes are checked against the ACL before the first is made.
-- A full Redis refuses only a script's first write, and only if that command can take memory. So the first write decides for them all.
local function commit(writes)
  for i = 2, #writes do
    if not redis.acl_check_cmd(unpack(writes[i])) then
      error({err = 'NOPERM this user may not run ' .. writes[i][1] .. ' here'})
    end
  end
  for _, write in ipairs(writes) do
    redis.call(unpack(write))
  end
end

-- peek is GET for a key that may be out of reach: in another slot, or not on this node while its slot is being moved.
-- Its second result is false in that case.
local function peek(name)
  local value = redis.pcall('GET', name)
  if type(value) ~= 'table' then
    return value, true
  elseif not redis.acl_check_cmd('GET', name) then
    error(value)
  end
  return false, false
end
