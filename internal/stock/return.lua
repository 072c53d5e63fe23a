-- Returns the units left, or an empty array if the order holds none, or else what the key holds.
if (not held or held == '0') and (isInteger or not text) then
  return {}
elseif not isInteger then
  return text
elseif left + held >= 2 ^ 53 then
  return {err = 'ERR increment or decrement would overflow'}
end
sell({
  -- No order has the empty ID, so this deletes nothing. As the first write, it lets a full Redis accept the others.
  {'HDEL', orders, ''},
  {'DECRBY', KEYS[1], '-' .. held},
  -- The order stays on record, so that a late retry of its take takes nothing.
  {'HSET', orders, order, answer .. ' 0 ' .. deadline},
}, '-' .. held)
return left + held
