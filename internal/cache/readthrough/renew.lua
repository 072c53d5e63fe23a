-- Gives the companion KEYS[1] the TTL ARGV[2] if it holds ARGV[1]. A TTL of 0 deletes it.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  return redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return 0
