-- A take with nothing to remember or record. It is as short as can be, since Redis hashes it each time.
-- KEYS[1]: the stock. ARGV[1]: the units. Returns the units left, or else what the key holds.
local text = redis.call('GET', KEYS[1])
local n = tonumber(text)
return n and n >= ARGV[1] + 0 and n < 2 ^ 53 and redis.call('DECRBY', KEYS[1], ARGV[1]) or text
