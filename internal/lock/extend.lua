-- ARGV[2]: the lease. Returns 1, or 0 if the owner does not hold the lock.
if holder ~= owner then
  return 0
end
hold(now + ARGV[2])
return 1
