-- A key's orders are one hash with no expiry, which no volatile-* policy evicts. Each field has a deadline of its own.

-- Returns the answer to an order's take, the units that it holds and its deadline, or nil if that has passed.
local function parseOrder(text)
  local answer, held, deadline = (text or ''):match('^(%d+) (%d+) (%d+)$')
  if answer and tonumber(deadline) > now then
    return answer, held, deadline
  end
end

-- Returns the same for the key in which format 1 kept one order, given what that key holds.
local function parseOldOrder(name, text)
  return parseOrder(text and string.format('%s %.0f', text, redis.call('PEXPIRETIME', name)))
end

-- Returns the writes that delete the lapsed orders among so many chosen at random.
local function forgetLapsed(orders, count)
  local fields, writes = redis.call('HRANDFIELD', orders, count, 'WITHVALUES'), {}
  for i = 1, #fields, 2 do
    if not parseOrder(fields[i + 1]) then
      table.insert(writes, {'HDEL', orders, fields[i]})
    end
  end
  return writes
end
