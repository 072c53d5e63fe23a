-- KEYS[1]: a key's orders. ARGV[1]: how many of them to check. Returns how many of those had lapsed, and are deleted.
local writes = forgetLapsed(KEYS[1], ARGV[1])
commit(writes)
return #writes
