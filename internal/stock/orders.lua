-- A key's orders are one hash with no expiry, which no volatile-* policy evicts. Each field has a deadline of its own.

-- Returns the answer to an order's take, the units that the order holds and its deadline, or nil if the deadline has passed.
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

-- Checks count orders, chosen at random, and returns the writes that delete those that have lapsed.
local function forgetLapsed(orders, count)
  local fields, writes = redis.call('HRANDFIELD', orders, count, 'WITHVALUES'), {}
  for i = 1, #fields, 2 do
    if not parseOrder(fields[i + 1]) then
      table.insert(writes, {'HDEL', orders, fields[i]})
    end
  end
  return writes
end
