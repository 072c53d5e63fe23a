-- KEYS: a key's sales, its writer's lease, its rejected sales.
-- ARGV: the writer, the lease in milliseconds or 0 to give it up, the most sales to return. Then, for
-- each sale that SQL has seen: its entry's ID, its event, and why it was rejected or ''.
-- Returns the ID, event, order and units of each next sale, or nil if another writer has the lease.
-- Running it twice does no harm.
local sales, lease, writer = KEYS[1], KEYS[2], ARGV[1]
for i = 4, #ARGV, 3 do
  local id, event, cause = ARGV[i], ARGV[i + 1], ARGV[i + 2]
  local entry = redis.call('XRANGE', sales, id, id)[1]
  -- A stream that was emptied and made again can repeat an ID.
  if entry and entry[2][2] == event then
    local writes = {{'XDEL', sales, id}}
    if cause ~= '' then
      redis.call('XLEN', KEYS[3])
      writes[2] = {'XADD', KEYS[3], '*', 'at', id:match('^%d+'), 'error', cause, unpack(entry[2])}
    end
    commit(writes)
  end
end

local holder = peek(lease)
if redis.call('XLEN', sales) == 0 then
  redis.call('DEL', sales)
  redis.pcall('DEL', lease)
  return {}
elseif holder and holder ~= writer then
  return false
elseif ARGV[2] == '0' then
  redis.pcall('DEL', lease)
  return {}
end
-- The lease only saves work, so the writer goes on if Redis is full or the lease is out of reach.
redis.pcall('SET', lease, writer, 'PX', ARGV[2])
local words = {}
for _, entry in ipairs(redis.call('XRANGE', sales, '-', '+', 'COUNT', ARGV[3])) do
  for _, word in ipairs({entry[1], entry[2][2], entry[2][4], entry[2][6]}) do
    table.insert(words, word)
  end
end
return words
