-- Follows a reader that has missed a key. KEYS: the key, its companion, its record.
-- ARGV: the event, the reader's connection, an ID for its nil, how long that is outstanding, whether callers are known
-- to overlap, whether fills can be dropped, hold, rest (how long after the hold nobody is held).
-- Returns {state, milliseconds of the hold that are left, whether callers overlap}.
local key, companion, record = KEYS[1], KEYS[2], KEYS[3]
local event, client, id, window = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
local hold, rest = tonumber(ARGV[7]), tonumber(ARGV[8])
local maxNils = 64
local r = open(record)

if event == 'leave' then
  for i = #r.nils, 1, -1 do
    if r.nils[i][1] == client then table.remove(r.nils, i) end
  end
  save(record, r)
  return {'passed', '0', '0'}
end

local counted, overlapped = false, r.overlapped
for _, given in ipairs(r.nils) do
  counted = counted or given[1] == client and given[2] == id
  r.overlapped = r.overlapped or given[1] ~= client or ARGV[5] == '1'
end
local function answer(state, left) return {state, string.format('%d', left), r.overlapped and '1' or '0'} end

local function count()
  if r.crowd > 0 then
    r.crowd = r.crowd + 1
  elseif not counted and #r.nils == maxNils then
    -- A longer list would slow Redis down in a stampede. So the nils are only counted, and no fill is dropped.
    r.kept = math.max(r.kept, r.tainted)
    r.nils, r.crowd, r.crowded = {}, maxNils + 1, now + window
  elseif not counted then
    r.nils[#r.nils + 1] = {client, id, now, now + window}
    if r.extra >= 0 then r.extra = r.extra + 1 end
  end
  save(record, r)
end

if not tainted(r) then r.tainted, r.extra = 0, -1 end
if event == 'nil' then
  count()
  return answer('passed', 0)
end
if r.overlapped and not overlapped then save(record, r) end

if redis.call('EXISTS', key) == 1 then
  -- A value that was kept in spite of a delete is not for those who have been waiting.
  return answer((tainted(r) or r.kept > now) and 'suspect' or 'cached', 0)
elseif event == 'look' then
  return answer('passed', 0)
elseif r.crowd > 0 and r.kept > now then
  return answer('suspect', 0)
elseif tainted(r) then
  -- A new lease would be of no use: its fill could not be told from the older ones.
  if r.overlapped and ARGV[6] == '1' and r.due > now then return answer('tainted', r.due - now) end
  return answer('suspect', 0)
end
local lease, token = redis.call('GET', companion) or '', 'A' .. client .. ':' .. id
if lease:sub(1, 1) == 'A' and lease ~= token then
  return answer('leased', redis.call('PTTL', companion) - rest)
end
redis.call('SET', companion, token, 'PX', hold + rest)
r.due, r.kept = now + hold, 0
count()
return answer('granted', hold)
