-- Redis undoes nothing, so every write is checked against the ACL before the first is made.
-- Once a script has written, Redis no longer stops it for lack of memory.
local function commit(writes)
  for _, write in ipairs(writes) do
    if not redis.acl_check_cmd(unpack(write)) then
      error({err = 'NOPERM this user may not run ' .. write[1] .. ' here'})
    end
  end
  for _, write in ipairs(writes) do
    redis.call(unpack(write))
  end
end
