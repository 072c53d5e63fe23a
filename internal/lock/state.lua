-- The last two of ARGV: 1 to pin the lock, and the grant's name in format 1 if that differs, or ''.
local oldGrant = table.remove(ARGV)
local pin = table.remove(ARGV) == '1'
local stored, grantInReach = peek(grant)
local old = not stored and oldGrant ~= '' and peek(oldGrant)
stored = stored or old
local digits, pinnedUntil, asks, grantee = parseGrant(stored)
local last = tonumber(digits)
-- expiry is -1 if the lock has none. A pinned lock has its expiry in the grant, and counts as free once that has passed.
local expiry = holder and redis.call('PEXPIRETIME', key)
if expiry == -1 and pinnedUntil and holder == grantee then
  expiry = pinnedUntil
  holder = now <= expiry and holder
end
-- An owner who took the lock with a plain SET has no token.
local token = holder == owner and grantee == owner and last

-- write makes the writes to the lock. If the owner has a token, it also makes the write toGrant, and deletes a grant of format 1.
local function write(writes, toGrant)
  local keepGrant = token and grantInReach
  writes[#writes + 1] = keepGrant and toGrant or nil
  commit(writes)
  if keepGrant and old then
    redis.pcall('DEL', oldGrant)
  end
end

-- hold gives the owner the lock until ends. If the lock is held already the first write is PEXPIREAT, so that a full Redis allows the script.
local function hold(ends)
  local writes = {holder and {'PEXPIREAT', key, ends} or {'SET', key, owner, 'PXAT', ends}}
  if not token then
    commit(writes)
  elseif pin and grantInReach then
    table.insert(writes, {'SET', key, owner})
    write(writes, {'SET', grant, string.format('%.0f@%.0f %s ', token, ends, asks) .. owner})
  else
    write(writes, expiringGrant(string.format('%.0f %s ', token, asks) .. owner, last, ends))
  end
end
