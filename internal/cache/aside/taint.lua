#!lua flags=allow-oom
-- Marks the record KEYS[1] with who deletes its key.
if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('SETRANGE', KEYS[1], 0, ARGV[1]) end
