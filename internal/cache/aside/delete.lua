-- Taints the outstanding nils of a key that is about to be deleted. KEYS: its record.
local r = open(KEYS[1])
if r.found then
  if not tainted(r) then r.extra = -1 end
  for _, given in ipairs(r.nils) do r.tainted = math.max(r.tainted, given[4]) end
  r.kept = math.max(r.kept, r.crowded)
  save(KEYS[1], r)
end
return 0
