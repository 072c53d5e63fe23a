-- KEYS: the lock, and its grant. ARGV[1]: the owner. The last of ARGV: the grant's name in format 1 if that differs, or ''.
local key, grant, owner, oldGrant = KEYS[1], KEYS[2], ARGV[1], table.remove(ARGV)
local holder = redis.call('GET', key)
local stored, grantInReach = peek(grant)
local old = not stored and oldGrant ~= '' and peek(oldGrant)
stored = stored or old
-- The grant is the last token and, until its release, how often it was asked for (1, or 2 for more) and by whom.
local digits, asks, grantee = (stored or '0'):match('^(%d+) ?(%d?) ?(.*)$')
local last = tonumber(digits)
-- An owner who took the lock with a plain SET has no token.
local token = holder == owner and grantee == owner and last

-- write makes a write to the lock and, if there is a token, stores text as the grant. The grant outlives both the
-- lock's end and the time that its token stands for, so that tokens rise even if the clock steps back.
local function write(toLock, text, ends)
  local keepGrant = token and grantInReach
  commit({toLock, keepGrant and {'SET', grant, text, 'PXAT', math.max(ends, math.ceil(last / 1000)) + 10000} or nil})
  if keepGrant and old then
    redis.pcall('DEL', oldGrant)
  end
end

-- A lock that is held already only gets a new deadline, which a full Redis allows too.
local function hold(ends)
  write(holder and {'PEXPIREAT', key, ends} or {'SET', key, owner, 'PXAT', ends},
    token and string.format('%.0f %s ', token, asks) .. owner, ends)
end
