-- This comes before the clock is read. Without TIME, that takes a write, which a full Redis refuses if the lock is gone.
if holder ~= owner then
  return 0
end
