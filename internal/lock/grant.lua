-- A grant is the lock's companion key. It holds TOKEN ASKS OWNER while the lock is held, and only TOKEN after its release. ASKS is 1, or 2
-- if the owner has asked again. While the lock is pinned, TOKEN is followed by @ and the end of the lease.
local function parseGrant(text)
  local digits, pinnedUntil, asks, grantee = (text or '0'):match('^(%d+)@?(%d*) ?(%d?) ?(.*)$')
  return digits, tonumber(pinnedUntil), asks, grantee
end

-- Returns the write that stores text as the grant KEYS[2]. The grant outlives by 10 s both the lock and the time that its token stands
-- for, so that tokens rise even if the clock steps back by that much.
local function expiringGrant(text, token, ends)
  return {'SET', KEYS[2], text, 'PXAT', math.max(ends, math.ceil(token / 1000)) + 10000}
end

