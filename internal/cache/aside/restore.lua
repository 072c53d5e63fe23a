-- Gives KEYS[1] back the ARGV[2] milliseconds that jitter took, unless a later write has replaced its TTL of ARGV[1].
local life = redis.call('PTTL', KEYS[1])
-- The TTL may have been rounded to seconds.
local passed = ARGV[1] - life
if life > 0 and passed >= -500 and passed < 1500 then redis.call('PEXPIRE', KEYS[1], life + ARGV[2]) end
