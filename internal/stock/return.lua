-- Returns the units left, or an empty array if the order holds none, or else what the key holds.
if (not held or held == '0') and (fit or not text) then
  return {}
elseif not fit then
  return text
elseif left + held >= 2 ^ 53 then
  return {err = 'ERR increment or decrement would overflow'}
end
-- The order stays on record, so that a late retry of its take takes nothing.
sell('-' .. held, {'SET', KEYS[2], answer .. ' 0', 'KEEPTTL'})
return left + held
