#!lua flags=no-writes
-- Returns those of the stems in ARGV that have no entry in the shard KEYS[1], although it is complete.
local missing = {}
if redis.call('ZSCORE', KEYS[1], '!complete') then
  for _, stem in ipairs(ARGV) do
    if not redis.call('ZRANGEBYLEX', KEYS[1], '[' .. stem, '(' .. stem .. 'g', 'LIMIT', 0, 1)[1] then
      missing[#missing + 1] = stem
    end
  end
end
return missing
