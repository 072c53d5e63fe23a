-- The start of every script that keeps a key's record of outstanding nils. docs/cache-aside.md has its fields.
-- The record may be out of reach, when memory is full or a Cluster moves its slot. The client's write must work all the same.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function open(name)
  local packed = redis.pcall('GET', name)
  local r = type(packed) == 'string' and cmsgpack.unpack(packed) or {nils = {}, tainted = 0, kept = 0, due = 0, extra = -1, crowd = 0, crowded = 0}
  for i = #r.nils, 1, -1 do
    if r.nils[i][4] <= now then table.remove(r.nils, i) end
  end
  if r.crowded <= now or r.crowd == 0 then r.crowd, r.crowded = 0, 0 end
  r.found = type(packed) == 'string' or nil
  return r
end

local function tainted(r) return r.tainted > now and #r.nils > 0 end

local function save(name, r)
  if not tainted(r) then r.tainted, r.extra = 0, -1 end
  local ends, found = math.max(r.kept, r.crowd > 0 and r.crowded or 0), r.found
  for _, given in ipairs(r.nils) do ends = math.max(ends, given[4]) end
  r.found = nil
  if ends > now then
    redis.pcall('SET', name, cmsgpack.pack(r), 'PX', ends - now)
  elseif found then
    redis.pcall('DEL', name)
  end
end

