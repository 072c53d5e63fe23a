#!lua flags=allow-oom
-- Changes entries of the list of pins KEYS[1], unless their scores have changed since the sweep read them. It adds no entry.
-- ARGV, for each entry: the lock, the score that was read, and the new score or 0 to remove the entry.
for i = 1, #ARGV, 3 do
  if tonumber(redis.call('ZSCORE', KEYS[1], ARGV[i])) == tonumber(ARGV[i + 1]) then
    if ARGV[i + 2] == '0' then
      redis.call('ZREM', KEYS[1], ARGV[i])
    else
      redis.call('ZADD', KEYS[1], ARGV[i + 2], ARGV[i])
    end
  end
end
