-- Runs a client's write of the key KEYS[1], and takes it back if it may be older than a delete. With no command, it follows
-- a write that has run and is kept. ARGV: the record, the companion, the connection, whether callers are known to overlap,
-- whether the write may be dropped, the TTL before jitter or 0, then the command.
-- Returns {the command's reply, the age of the nil that it answers, whether it replaced a value, whether it was dropped}.
-- The age is -1 if it answers none, and -2 if that is not known.
local key, record, client, given = KEYS[1], ARGV[1], ARGV[3], tonumber(ARGV[6])
-- After a dropped fill, each further nil is a load that plain Redis would have saved. So many end the dropping.
local maxExtra = 8
local life, reply = -2, 0
if ARGV[7] then
  life, reply = redis.call('PTTL', key), redis.pcall(unpack(ARGV, 7))
  if type(reply) == 'table' and reply.err then return reply end
end
local stored = reply and reply ~= 0
if stored and given > 0 and life > 0 and math.abs(given - life) <= 2000 then
  -- The write keeps a deadline that has had its jitter.
  redis.pcall('PEXPIRE', key, ARGV[6])
end

local r, age, dropped = open(record), -1, 0
if tainted(r) then
  if ARGV[5] == '1' and (r.overlapped or ARGV[4] == '1') and r.extra <= maxExtra then
    r.extra = math.max(r.extra, 0)
    if stored then dropped = redis.call('DEL', key) end
  else
    r.kept, r.due = r.tainted, 0
  end
else
  r.due = 0
end
if r.crowd > 0 then
  r.crowd, age = r.crowd - 1, -2
elseif #r.nils > 0 then
  -- A pool may send the fill on another connection than the one that got the nil.
  local answered = 1
  for i = #r.nils, 1, -1 do
    if r.nils[i][1] == client then answered = i end
  end
  age = now - table.remove(r.nils, answered)[3]
end
save(record, r)
redis.pcall('DEL', ARGV[2])
return {reply, age, stored and life ~= -2 and 1 or 0, dropped}
