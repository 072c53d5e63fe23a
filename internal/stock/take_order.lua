-- ARGV[4]: the units. ARGV[5]: how long the order is remembered.
-- Returns the units left. For a known order it returns an array: the first answer, the units that the order holds and its deadline. If
-- nothing can be taken, it returns what the key holds.
local units = ARGV[4]
if answer then
  return {tonumber(answer), held, deadline}
elseif not isInteger or left < tonumber(units) then
  return text
end
left = left - units
-- DECRBY comes first, so that a full Redis refuses the take. Without TIME the clock has written already, and the take is accepted whole.
local writes = {{'DECRBY', KEYS[1], units}}
if order ~= '' then
  table.insert(writes, {'HSET', orders, order, string.format('%.0f %s %.0f', left, units, now + ARGV[5])})
  -- Each new order checks four others, so the hash stops growing once a quarter of it has lapsed.
  for _, write in ipairs(forgetLapsed(orders, 4)) do
    if write[3] ~= order then
      table.insert(writes, write)
    end
  end
end
sell(writes, units)
return left
