-- Deletes KEYS[1] if it is still the value that expires at ARGV[1].
if redis.call('PEXPIRETIME', KEYS[1]) == tonumber(ARGV[1]) then
  return redis.call('UNLINK', KEYS[1])
end
return 0
