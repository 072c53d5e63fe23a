-- Moves one order from format 1. KEYS: the stock, its orders, the order's key in format 1. ARGV[1]: the order's ID.
local answer, held, deadline = parseOldOrder(KEYS[3], redis.call('GET', KEYS[3]))
local newer = parseOrder(redis.call('HGET', KEYS[2], ARGV[1]))
if answer then
  -- DEL comes first, so that a full Redis allows the move.
  commit({{'DEL', KEYS[3]}, not newer and {'HSET', KEYS[2], ARGV[1], answer .. ' ' .. held .. ' ' .. deadline} or nil})
end
return 0
