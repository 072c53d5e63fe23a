-- The order stays on record, so that a late retry of its take takes nothing.
if unfit and text then
  return {err = unfit}
elseif not held or held == '0' then
  return false
elseif unfit then
  return {err = unfit}
elseif left + held >= 2 ^ 53 then
  return {err = 'ERR increment or decrement would overflow'}
end
sell('-' .. held, {'SET', KEYS[2], answer .. ' 0', 'KEEPTTL'})
return left + held
