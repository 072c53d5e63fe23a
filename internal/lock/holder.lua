-- KEYS: the lock, and its grant. ARGV[1]: the owner.
local key, grant, owner = KEYS[1], KEYS[2], ARGV[1]
local holder = redis.call('GET', key)
