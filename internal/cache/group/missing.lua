#!lua flags=no-writes
-- Returns the mark of the shard KEYS[1], which may be empty, and then those of the stems in ARGV that have no entry there.
local missing = {redis.call('ZRANGEBYLEX', KEYS[1], '[!', '("', 'LIMIT', 0, 1)[1] or ''}
for _, stem in ipairs(ARGV) do
  if not redis.call('ZRANGEBYLEX', KEYS[1], '[' .. stem, '(' .. stem .. 'g', 'LIMIT', 0, 1)[1] then
    missing[#missing + 1] = stem
  end
end
return missing
