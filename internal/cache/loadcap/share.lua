-- Shares one rule's places among the proxies. Each proxy sends its whole state, so a run may be repeated. docs/formats.md has the layout.
-- ARGV: the proxy, the cap, the places that it has, 1 if it has or wants spare ones, its queue's length, and how long the first there have waited.
-- It returns how many of those get a place, and 1 if the spare places are this proxy's.
-- A proxy that has not reported for so many milliseconds loses its places.
local patience = 2000
local own, limit, running, spare, queued = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1', tonumber(ARGV[5])

-- Times count from the key's creation, and its TTL is the clock.
local text = redis.call('GET', KEYS[1])
local state, now = {proxies = {}}, 0
if text then
  state = cjson.decode(text)
  now = state.life - redis.call('PTTL', KEYS[1])
end
state.proxies[own] = nil

local free = limit - running
for id, proxy in pairs(state.proxies) do
  if proxy.seen + patience <= now then
    state.proxies[id] = nil
  else
    free, spare = free - proxy.running, spare and not proxy.spare
  end
end

local function arrival(n) return ARGV[5 + n] and now - ARGV[5 + n] end

-- Counts the other proxies' callers that arrived earlier. Only the start of each queue is known.
-- If all of that start is earlier, the whole queue is counted.
local function ahead(arrived)
  local count = 0
  for _, proxy in pairs(state.proxies) do
    local earlier = 0
    while proxy.first[earlier + 1] and proxy.first[earlier + 1] < arrived do earlier = earlier + 1 end
    count = count + (proxy.first[earlier + 1] and earlier or proxy.queued)
  end
  return count
end

local granted = 0
while arrival(granted + 1) and granted + ahead(arrival(granted + 1)) < free do granted = granted + 1 end

local first = {}
for n = granted + 1, #ARGV - 5 do first[n - granted] = arrival(n) end
state.proxies[own] = {seen = now, running = running + granted, spare = spare, queued = queued - granted, first = first}
state.life = now + patience
redis.call('SET', KEYS[1], cjson.encode(state), 'PX', patience)
return {{granted, spare and 1 or 0}}
