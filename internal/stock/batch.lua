-- Removes the sales that SQL has seen from their stream, and returns the next ones. Running it twice does no harm.
-- KEYS: a stream of a key's sales, its writer's lease, the streams to which its sales can move.
-- ARGV: the writer, the lease in milliseconds or 0 to give it up, the most sales to return, the ID that they follow or ''. Then, for each
-- sale that leaves the stream: its entry's ID, its event, the number of the key to move it to or '', and SQL's error.
-- Returns the ID, event, order, units and time of each next sale, or nil if another writer has the lease.
local sales, lease, writer = KEYS[1], KEYS[2], ARGV[1]

local function parse(entry)
  local sale = {at = entry[1]:match('^%d+')}
  for i = 1, #entry[2], 2 do
    sale[entry[2][i]] = entry[2][i + 1]
  end
  return sale
end

for i = 5, #ARGV, 4 do
  local id, event, target, cause = ARGV[i], ARGV[i + 1], KEYS[tonumber(ARGV[i + 2])], ARGV[i + 3]
  local entry = redis.call('XRANGE', sales, id, id)[1]
  local sale = entry and parse(entry)
  -- A stream that was emptied and made again can repeat an ID.
  if sale and sale.event == event then
    local writes = {{'XDEL', sales, id}}
    if target then
      redis.call('XLEN', target)
      writes[2] = {'XADD', target, '*', 'at', sale.at, 'error', cause, 'event', event, 'order', sale.order, 'units', sale.units}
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
end
local entries = ARGV[2] == '0' and {} or redis.call('XRANGE', sales, ARGV[4] == '' and '-' or '(' .. ARGV[4], '+', 'COUNT', ARGV[3])
if #entries == 0 then
  redis.pcall('DEL', lease)
  return {}
end
-- The lease only saves work, so the writer goes on if Redis is full or the lease is out of reach.
redis.pcall('SET', lease, writer, 'PX', ARGV[2])
local words = {}
for _, entry in ipairs(entries) do
  local sale = parse(entry)
  for _, word in ipairs({entry[1], sale.event, sale.order, sale.units, sale.at}) do
    table.insert(words, word)
  end
end
return words
