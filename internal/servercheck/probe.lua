-- ARGV: commands, each as one line of words. Nothing is changed.
-- Returns whether there is redis.acl_check_cmd, whether PEXPIRE takes options, and each command that is unknown or denied.
local function fails(why, ...)
  local reply = redis.pcall(...)
  return type(reply) == 'table' and (reply.err or ''):find(why)
end

local lacking = {1, 1}
if not redis.acl_check_cmd then
  lacking = {0, fails('Wrong number', 'PEXPIRE', '__cp:check', 1, 'NX') and 0 or 1}
end
for _, line in ipairs(ARGV) do
  local words = {}
  for word in line:gmatch('%S+') do
    table.insert(words, word)
  end
  local usable
  if redis.acl_check_cmd then
    local known, allowed = pcall(redis.acl_check_cmd, unpack(words))
    usable = known and allowed
  else
    -- With no arguments, a command that exists fails for another reason.
    usable = not fails('Unknown Redis command', words[1])
  end
  if not usable then
    table.insert(lacking, words[1])
  end
end
return lacking
