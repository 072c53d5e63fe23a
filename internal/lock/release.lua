-- ARGV[2]: the waiters' channel, or empty to announce nothing. ARGV[3], if given: release only this token, and only if the owner has asked
-- for it once. An owner who has asked again may have been given the token, and be at work.
-- Returns 0 if nothing was released. Otherwise it returns the token, or 1 for a lock of a plain SET. If the release was announced, it
-- returns a pair: that number, and how many subscribers this node has.
if holder ~= owner or ARGV[3] and (token ~= tonumber(ARGV[3]) or asks ~= '1') then
  return 0
end
write({{'DEL', key}}, expiringGrant(digits, last, now))
if ARGV[2] == '' or not redis.acl_check_cmd('PUBLISH', ARGV[2], '') then
  return token or 1
end
return {token or 1, redis.call('PUBLISH', ARGV[2], token and digits or '')}
