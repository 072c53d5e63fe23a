-- KEYS: the stock, its orders, its sales that await SQL.
-- ARGV[1]: the order's ID, or ''. ARGV[2]: the event, or '' to record nothing. ARGV[3]: the order's key in format 1,
-- which is not among KEYS because some servers hash it to another slot.
local orders, order, event = KEYS[2], ARGV[1], ARGV[2]
local text = redis.call('GET', KEYS[1])
local left = tonumber(text)
local isInteger = left and math.abs(left) < 2 ^ 53 and (text == '0' or text:find('^%-?[1-9]%d*$'))
local answer, held, deadline
if order ~= '' then
  answer, held, deadline = parseOrder(redis.call('HGET', orders, order))
  if not answer then
    answer, held, deadline = parseOldOrder(ARGV[3], (peek(ARGV[3])))
  end
end

-- sell makes the writes and, if there is an event, queues the sale for SQL. units is negative for a return.
local function sell(writes, units)
  if event ~= '' then
    redis.call('XLEN', KEYS[3]) -- If this is no stream, or out of reach, fail while nothing has changed.
    table.insert(writes, {'XADD', KEYS[3], '*', 'event', event, 'order', order, 'units', units})
  end
  commit(writes)
end
