-- ARGV[2]: the waiters' channel. ARGV[3], if given: release only this token, and only if it was asked
-- for once. Otherwise the owner may have heard of it through a retry.
-- Returns 0, or else the token (1 for none), negated if the user may not tell the waiters.
if holder ~= owner or ARGV[3] and (token ~= tonumber(ARGV[3]) or asks ~= '1') then
  return 0
end
-- DEL comes first, since it also works when Redis is out of memory.
commit({{'DEL', key}, token and keep(string.format('%.0f', token), now) or nil})
if not redis.acl_check_cmd('PUBLISH', ARGV[2], '') then
  return -(token or 1)
end
redis.call('PUBLISH', ARGV[2], token or '')
return token or 1
