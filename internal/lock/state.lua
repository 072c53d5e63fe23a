-- KEYS: the lock, and its grant. ARGV[1]: the owner.
local key, grant, owner = KEYS[1], KEYS[2], ARGV[1]
local holder = redis.call('GET', key)
-- The grant is the last token and, until its release, how often it was asked for (1, or 2 for more) and by whom.
local digits, asks, grantee = (redis.call('GET', grant) or '0'):match('^(%d+) ?(%d?) ?(.*)$')
local last = tonumber(digits)
-- An owner who took the lock with a plain SET has no token.
local token = holder == owner and grantee == owner and last

-- The grant outlives both the lock and the time that its token stands for, so tokens rise if the clock steps back.
local function keep(text, ends)
  return {'SET', grant, text, 'PXAT', math.max(ends, math.ceil(last / 1000)) + 10000}
end

local function hold(ends)
  local writes = {{'SET', key, owner, 'PXAT', ends}}
  if token then
    writes[2] = keep(string.format('%.0f %s ', token, asks) .. owner, ends)
  end
  commit(writes)
end
