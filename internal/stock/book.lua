-- KEYS: the stock, the order, the sales that await SQL.
-- ARGV[1]: the order's ID, or ''. ARGV[2]: the event, or '' to record nothing.
local order, event = ARGV[1], ARGV[2]
local text = redis.call('GET', KEYS[1])
local left = tonumber(text)
local fit = left and math.abs(left) < 2 ^ 53 and (text == '0' or text:find('^%-?[1-9]%d*$'))
-- An order holds the answer to its take, and the units that it has not returned.
local answer, held = (order ~= '' and redis.call('GET', KEYS[2]) or ''):match('^(%d+) (%d+)$')

-- remember is the write to the order.
local function sell(units, remember)
  local writes = {{'DECRBY', KEYS[1], units}, remember}
  if event ~= '' then
    redis.call('XLEN', KEYS[3]) -- If this is no stream, fail while nothing has changed.
    table.insert(writes, {'XADD', KEYS[3], '*', 'event', event, 'order', order, 'units', units})
  end
  commit(writes)
end
