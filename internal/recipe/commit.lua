-- Redis undoes nothing, so the later writes are checked against the ACL before the first is made.
-- Once a script has written, Redis no longer stops it for lack of memory.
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
