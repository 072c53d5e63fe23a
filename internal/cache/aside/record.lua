-- Keeps the record of a cache-aside key's outstanding nils. docs/cache-aside.md has its layout.
-- ARGV: the other of the key and its record, the event, the Terms as JSON, then what the event takes.
--
-- Only one of the two is declared, so that this also runs while a Cluster moves their slot. Behind a write that is the key.
-- Otherwise it is the record, which is so never created on one node while the other has it: that would stop the move.
local record, key, event = KEYS[1], ARGV[1], ARGV[2]
if event == 'fill' or event == 'script' then key, record = KEYS[1], ARGV[1] end
local text = redis.call('GET', record)
if not text and event ~= 'miss' and event ~= 'due' then return {} end

-- Nils beyond maxNils are only counted. After a delete, spareDrops more fills may be dropped than are expected.
local maxNils, spareDrops, linger, blank = 64, 8, 200, '            '
local terms, r, now = cjson.decode(ARGV[3]), {nils = {}}, 0
if text then
  -- Times count from the record's creation. Its TTL is the clock.
  r = cjson.decode(text:sub(#blank + 1))
  now = r.life - redis.call('PTTL', record)
end

if r.more and r.more.to <= now then r.more = nil end
local nils, counted, unanswered = {}, r.more and r.more.count or 0, 0
for _, n in ipairs(r.nils) do
  if n.to > now then
    nils[#nils + 1], counted = n, counted + (n.loose and 0 or 1)
  elseif n.beaten then
    unanswered = unanswered + 1
  end
end
local changed = #nils < #r.nils
r.nils = nils

local deleter = text and text:sub(1, #blank) or blank
if event == 'script' then
  -- A client's script has run. It is taken for a fill if the key is there, and otherwise for a delete.
  if redis.call('EXISTS', key) == 1 then event = 'fill' else deleter = ARGV[4] end
end
if deleter ~= blank then
  changed, r.deleter, r.spare = true, deleter, spareDrops
  local function taint(n)
    n.old = true
    if n.loose then return end
    r.tainted = math.max(r.tainted or 0, n.to)
    if now - n.at < terms.lease then r.spare = r.spare + (n.count or 1) end
  end
  for _, n in ipairs(nils) do taint(n) end
  if r.more then taint(r.more) end
end

local function untaint()
  if counted == 0 or (r.tainted or 0) <= now then r.tainted, r.overdue = nil, nil end
end
untaint()

local function save()
  if not changed then return end
  -- A record outlasts its nils for a moment, so that a reader who has just missed the fill finds the value.
  r.life = math.max(r.suspect or 0, r.quiet or 0, r.more and r.more.to or 0, r.contested and now + linger or 0)
  for _, n in ipairs(nils) do r.life = math.max(r.life, n.to) end
  if r.life > now then
    redis.call('SET', record, blank .. cjson.encode(r), 'PX', r.life - now)
  else
    redis.call('DEL', record)
  end
end

local function add(conn, host)
  local n = {conn = conn, host = host, at = now, to = now + terms.window}
  for _, other in ipairs(nils) do
    n.twin = n.twin or other.conn == conn or nil
    -- Loads are merged within a process, which has one connection or a pool of them.
    n.loose = n.loose or terms.merges and not other.loose and (other.conn == conn or terms.pooled and other.host == host) or nil
  end
  if #nils < maxNils then
    nils[#nils + 1] = n
  elseif not n.loose then
    r.more = r.more or {count = 0, at = now}
    r.more.count, r.more.to = r.more.count + 1, n.to
  end
  counted, changed = counted + (n.loose and 0 or 1), true
  return n
end

local function remove(i)
  counted, changed = counted - (nils[i].loose and 0 or 1), true
  return table.remove(nils, i)
end

local function flag(on) return on and 1 or 0 end

local function lease(conn, host)
  r.holder, r.host, r.since, r.due, changed = conn, host, now, now + terms.lease, true
end

if event == 'miss' then
  -- ARGV: for each reader, its mode, connection and host. A "wait" comes last, and gets a nil only with the lease.
  local exists, granted, awaited = redis.pcall('EXISTS', key) == 1, 0, nil
  local cached = exists and not r.tainted and (r.suspect or 0) <= now
  local state, since, due = 'open', r.since or now, r.due or 0
  if r.tainted then
    -- No fill is certainly fresh until all of these have come, so there is no use in a new lease.
    state, since, due = 'tainted', 0, 0
    for _, n in ipairs(nils) do
      if not n.loose then since, due = math.max(since, n.at), math.max(due, n.at + terms.lease) end
    end
    for _, n in ipairs(nils) do
      if n.old and not n.loose and n.at + terms.lease <= now then due = 0 end
    end
  end
  if exists then
    state = cached and 'cached' or 'deleted'
  elseif r.tainted then
    if due <= now or r.spare <= 0 or not terms.drops or not (r.awaited or terms.overlapped) then state = 'deleted' end
  elseif r.due and counted > 0 then
    state = due > now and 'leased' or 'lapsed'
  end
  for i = 4, #ARGV, 3 do
    local mode, conn, host = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    if state == 'open' then
      lease(conn, host)
      state, since, due, granted, r.suspect = 'leased', now, r.due, 1, nil
      add(conn, host)
    elseif mode == 'nil' or not cached and (mode == 'pass' or state == 'deleted' or state == 'lapsed') then
      add(conn, host)
    elseif not cached then
      awaited, r.contested = true, true
    end
  end
  if ARGV[4] and awaited ~= r.awaited then r.awaited, changed = awaited, true end
  save()
  return {state, granted, r.holder or '', r.host or '', now - since, due - now, unanswered, flag(r.more), flag(r.abandoned)}
end

if event == 'fill' then
  -- ARGV: the connection, and 1 if it has missed keys of this shape.
  -- A pool may send a fill on any connection, so the nil that it answers is only the likeliest one.
  local conn, mayLoad, best, least = ARGV[4], terms.pooled or ARGV[5] == '1', nil, math.huge
  for i, n in ipairs(nils) do
    local age = now - n.at
    local doubt = (n.conn == conn and 0 or 2e9) + (n.loose and 1e9 or 0) + (terms.load > 0 and math.abs(age - terms.load) or -age)
    if doubt < least then best, least = i, doubt end
    if n.old and age >= terms.lease then r.overdue = true end
  end
  local n
  if best and nils[best].conn == conn then
    n = remove(best)
  elseif mayLoad and r.more then
    n, counted, changed = {conn = conn, at = r.more.at, old = r.more.old}, counted - 1, true
    r.more.count = r.more.count - 1
    if r.more.count == 0 then r.more = nil end
  elseif mayLoad and best and (terms.pooled or not r.tainted or r.deleter ~= conn) then
    n = remove(best)
  else
    -- It is a writer's own value, and the fills are still to come.
    save()
    return {}
  end
  -- A fill that comes while a reader waits shows that there are two callers. Two nils may be one caller's.
  local second = n.beaten and not n.old
  local raced, drop = r.awaited or second, false
  if r.tainted and terms.drops and (r.awaited or terms.overlapped or r.deleter == 'not a client') then
    -- Each drop may cause loads that plain Redis would have saved. Once the spare ones are used, only stragglers are dropped.
    drop = n.old or (terms.pooled or n.conn ~= conn) and (r.spare > 0 or r.overdue and counted == 0)
    r.spare = r.spare - 1
  end
  if drop then
    redis.call('DEL', key)
  else
    r.suspect = r.tainted
  end
  for _, other in ipairs(nils) do other.beaten = true end
  r.due, r.abandoned = nil, nil
  untaint()
  save()
  return {now - n.at, flag(drop), flag(n.conn ~= conn), flag(n.twin and second), flag(n.beaten), flag(raced), unanswered}
end

if event == 'due' then
  -- ARGV: the connection, its host, the life below which the entry is due, and the pause between early nils.
  local life = redis.call('PTTL', key)
  if life <= 0 or life > tonumber(ARGV[6]) or r.tainted or (r.quiet or 0) > now then return {0, life} end
  lease(ARGV[4], ARGV[5])
  add(ARGV[4], ARGV[5]).early, r.quiet = true, now + tonumber(ARGV[7])
  save()
  return {1, life}
end

if event == 'claim' then
  for _, n in ipairs(nils) do
    if n.early and not r.tainted then
      n.early, changed = nil, true
      save()
      return {1}
    end
  end
  return {}
end

if event == 'leave' then
  -- ARGV: the connection that has closed.
  for i = #nils, 1, -1 do
    if nils[i].conn == ARGV[4] then remove(i) end
  end
  if r.holder == ARGV[4] and r.due then r.due, r.abandoned = nil, true end
  untaint()
end
save()
return {}
