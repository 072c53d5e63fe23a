-- Applies events to the records of cache-aside keys. docs/formats.md has a record's layout, and model_test.go the same rules in Go.
-- Each event has one entry in KEYS and three in ARGV. The entry in KEYS is its key or its record, and the first in ARGV is the other.
-- The second is the condition under which the event has any effect, and the third is its name and numbers as a JSON array.
--
-- Only one of the two names is declared, so that the script also runs while a Cluster moves their slot. An event that follows a write
-- declares the key. Any other declares the record, so that no record is created on one node while the other has one: that would stop the move.
--
-- The rules for dropping a fill:
-- 1. Each nil is counted in r.new until it expires. Each stored value strikes off one nil, and shortens the life of the others.
-- 2. A delete moves the count to r.old. While r.old is there, any stored string may be stale, and is dropped if r.drops is set.
-- 3. A plain SET that strikes off a nil may be a writer's own value, with the fill still to come. r.doubt is when that nil
--    would have expired. After a delete, NX writes are dropped until then.
local results, key, record, event = {}

-- advance goes on to the next event that may have an effect, and returns false if there is none.
local function advance()
  for i = #results + 1, #KEYS do
    local needs = ARGV[3 * i - 1]
    key, record, event = KEYS[i], ARGV[3 * i - 2], ARGV[3 * i]
    if #key > #record then key, record = record, key end -- A record's name contains its key's.
    if not (needs == 'record' and redis.pcall('EXISTS', record) == 0 or needs == 'absence' and redis.pcall('EXISTS', key) == 1) then return true end
    results[i] = ''
  end
  return false
end

-- Most writes meet no record, and defining the functions below would cost more than all the rest of them.
if not advance() then return results end

-- How long a record outlasts a fill, in milliseconds.
local linger = 1000
-- The current event's record, and the time on that record's clock.
local r, now

local function endLease()
  r.holder, r.since, r.due, r.repeated, r.early = nil, nil, nil, nil, nil
end

-- A fill does not say which nil it answers. So r.old stays, even at 0, until every nil is struck off or the old ones have expired.
local function expire()
  if r.new and (r.new == 0 or r.newEnd <= now) then r.new, r.newAt, r.newEnd = nil, nil, nil end
  if r.old and (r.old == 0 and not r.new or r.oldEnd <= now) then
    r.old, r.oldAt, r.oldEnd = nil, nil, nil
    endLease()
  end
  if r.doubt and r.doubt <= now then r.doubt = nil end
  if r.late and r.late <= now then r.late = nil end
  if r.jitter and r.jitter <= now then r.jitter = nil end
  if not (r.old or r.doubt) then r.drops = nil end
  if not (r.new or r.old or r.doubt) then
    r.wanted = nil
    endLease()
  end
end

-- Counts nils that clients are about to get, and that are outstanding for lasts.
local function give(nils, lasts)
  if nils > 0 then r.new, r.newAt, r.newEnd = (r.new or 0) + nils, now, math.max(r.newEnd or 0, now + lasts) end
end

local function lease(conn, hold)
  endLease()
  r.holder, r.since, r.due = conn, now, now + hold
end

local events = {}

-- Readers have missed the key. The first four numbers after conn count them: the final ones get nil even if the key is there by now,
-- the passing ones cannot wait, the waiting ones can, and the unplaced ones get no nil yet, because of max_loads.
-- repeats is 1 if one of them is the holder's first repeat.
function events.miss(conn, final, passing, waiting, unplaced, repeats, ofString, hold, lasts)
  if final + passing + waiting + unplaced == 0 then return end
  local dropping = r.old and r.drops and ofString == 1
  local life = redis.pcall('PTTL', key)
  if type(life) == 'number' and life ~= -2 and not dropping then
    give(final, lasts)
    return {'cached', life}
  end
  if not r.holder or r.early and r.due <= now then
    if final + passing + waiting == 0 then return 'free' end
    lease(conn, hold)
    give(math.max(final + passing, 1), lasts)
    r.wanted = r.wanted or final + passing > 1 or nil
    return (r.filled or 0) > now and 'regranted' or 'granted'
  end
  r.wanted = r.wanted or conn ~= r.holder or r.repeated or final + passing + waiting + unplaced > 1 or nil
  r.repeated = r.repeated or repeats == 1 or nil
  if r.due <= now or r.old and not dropping then
    give(final + passing + waiting, lasts)
    return r.due <= now and 'lapsed' or 'outdated'
  end
  give(final + passing, lasts)
  return {'leased', 0, r.holder, now - r.since, r.due - now, r.repeated and 1 or 0}
end

-- A reader has found the key near its expiry. It gets an early nil and the lease, unless a load is running.
function events.due(conn, lead, hold, lasts)
  local life = redis.call('PTTL', key)
  if life <= 0 or life > lead or r.new or r.old then return {'cached', life} end
  lease(conn, hold)
  give(1, lasts)
  r.early, r.wanted = true, true
  return 'granted'
end

-- Answers whether a client that has had a nil has ended its load. conn is 0 unless it had the lease.
-- A missing record proves nothing, since a flush may have removed it.
function events.loading(conn)
  local passed = r.life and (not r.holder or conn ~= 0 and conn ~= r.holder)
  return (passed or not r.early and redis.pcall('EXISTS', key) == 1) and 'ended'
end

-- A connection has closed, or gives up its lease.
function events.closed(conn)
  if r.holder == conn then endLease() end
end

-- The key is deleted. drops is 1 if the fills that this outdates are to be dropped.
function events.deleted(drops)
  if not (r.new or r.old or r.doubt) then return end
  -- Redis checks its memory only at a script's first write, and a delete must count while it is full.
  redis.call('PEXPIRE', record, r.life - now)
  r.drops = r.drops or drops == 1 or nil
  if r.new then
    r.old, r.oldAt, r.oldEnd = (r.old or 0) + r.new, r.newAt, math.max(r.oldEnd or 0, r.newEnd)
    r.new, r.newAt, r.newEnd = nil, nil, nil
  end
end

-- A value is about to be stored. After an early nil the application takes the key to be gone, so an NX fill must find it so.
function events.storing(nx, jitterWithin)
  if nx == 1 and r.early then redis.call('DEL', key) end
  if jitterWithin > 0 and redis.pcall('EXISTS', key) == 0 then r.jitter = now + jitterWithin end
end

-- The key has been given a TTL. If that belongs to a fill, jitter leaves share millionths of it. late is late_fill_ttl, or 0.
function events.renewed(share, late)
  local life = r.jitter and share > 0 and redis.call('PTTL', key) or 0
  if life > 0 then
    redis.call('PEXPIRE', key, math.ceil(life * share / 1e6))
    r.jitter = nil
  end
  if r.late and late > 0 then redis.call('PEXPIRE', key, late, 'LT') end
end

-- Takes one nil off the count, an old one first. The others then last two load times from when they were given, or least if that is longer.
local function strikeOff(nx, load, least)
  -- This fill has taken as long as its lease has run. After a lapse it is more likely to answer one of the later nils.
  load = math.max(load, now - (r.due and r.due > now and r.since or r.newAt or r.oldAt))
  local rest = math.max(2 * load, least)
  -- While r.doubt lasts, an NX fill may answer a nil that a plain SET has struck off already.
  local struck = nx == 1 and r.doubt and 0 or 1
  if r.old and r.old > 0 then r.old = r.old - struck else r.new = r.new - struck end
  if r.new then r.newEnd = math.min(r.newEnd, r.newAt + rest) end
  if r.old then r.oldEnd = math.min(r.oldEnd, r.oldAt + rest) end
end

-- A value has been written. It is deleted again if it may be stale, and otherwise gets its TTL. ttl is for a key that has none.
function events.stored(nx, mayDrop, jitterWithin, share, ttl, late, load, least)
  local outdated, answers, wanted = r.old, r.old or r.new, r.wanted
  -- A write that has stored nothing, as SET XX may, must not pass for the stale fill.
  if outdated and redis.call('EXISTS', key) == 0 then return end
  -- A hash may be filled by several commands, so dropping it would leave a fragment.
  local drop = r.drops and (outdated or nx == 1) and type(redis.pcall('GET', key)) == 'string'
  -- This may be a writer's own value. The fill of the nil that it strikes off is then still to come.
  if answers and nx == 0 and (drop or mayDrop == 1) then r.doubt = math.max(r.doubt or 0, r.oldEnd or 0, r.newEnd or 0) end
  if outdated and late > 0 then r.late = math.max(r.late or 0, r.oldEnd) end
  if answers then
    strikeOff(nx, load, least)
    -- A reader who has just missed the fill must meet a record, or it would take a lease with no look at the key.
    r.filled = now + linger
  end
  if drop then
    redis.call('DEL', key)
    -- While NX fills are dropped, readers must not wait for one, so the lease lapses now.
    if r.due and not outdated then r.due = now end
    r.jitter = nil
    return 'dropped'
  end
  endLease()
  r.wanted = nil
  if answers and jitterWithin > 0 then r.jitter = now + jitterWithin end
  if ttl > 0 then redis.call('PEXPIRE', key, ttl, 'NX') end
  events.renewed(share, late)
  return wanted and {'wanted', redis.call('PTTL', key)}
end

-- A client's script has run. It has stored the key if that is there, and otherwise deleted it.
function events.ran(drops, late, load, least)
  if redis.call('EXISTS', key) == 0 then return events.deleted(drops) end
  return events.stored(0, drops, 0, 0, 0, late, load, least)
end

local function run()
  -- Times count from the record's creation, and its TTL is the clock.
  local text = redis.call('GET', record)
  r, now = {}, 0
  if text then
    r = cjson.decode(text)
    now = r.life - redis.call('PTTL', record)
    expire()
  end
  local call = cjson.decode(event)
  local result = events[call[1]](unpack(call, 2))
  expire()
  r.life = math.max(r.newEnd or 0, r.oldEnd or 0, r.doubt or 0, r.late or 0, r.jitter or 0, r.filled or 0)
  if r.life > now then
    local changed = cjson.encode(r)
    if changed ~= text then redis.call('SET', record, changed, 'PX', r.life - now) end
  elseif text then
    redis.call('DEL', record)
  end
  return result or ''
end

repeat
  local ok, result = pcall(run)
  results[#results + 1] = (ok or type(result) == 'table') and result or {err = result}
until not advance()
return results
