-- ARGV[3]: the units. ARGV[4]: how long the order is remembered.
-- Returns the units left: as a string if that is the answer to an earlier take.
if answer then
  return answer
elseif unfit then
  return {err = unfit}
end
left = left - ARGV[3]
if left < 0 then
  return false
end
sell(ARGV[3], order ~= '' and {'SET', KEYS[2], string.format('%.0f %s', left, ARGV[3]), 'PX', ARGV[4]} or nil)
return left
