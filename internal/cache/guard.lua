-- Runs right behind a client's script. Unless KEYS[1] is still the entry that was
-- cached before, with the deadline ARGV[1], the script may have made a fragment.
if redis.call('PEXPIRETIME', KEYS[1]) ~= tonumber(ARGV[1]) then
  return redis.call('DEL', KEYS[1])
end
return 0
