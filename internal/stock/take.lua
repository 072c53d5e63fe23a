-- ARGV[1]: the units. This is a take with nothing to remember or record.
if unfit then
  return {err = unfit}
end
return left >= tonumber(ARGV[1]) and redis.call('DECRBY', KEYS[1], ARGV[1])
