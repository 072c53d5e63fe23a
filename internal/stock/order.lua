-- ARGV[3]: the units. ARGV[4]: how long the order is remembered.
-- Returns the units left, or the answer to an earlier take in an array, or else what the key holds.
if answer then
  return {tonumber(answer)}
elseif not fit or left < tonumber(ARGV[3]) then
  return text
end
left = left - ARGV[3]
sell(ARGV[3], order ~= '' and {'SET', KEYS[2], string.format('%.0f %s', left, ARGV[3]), 'PX', ARGV[4]} or nil)
return left
