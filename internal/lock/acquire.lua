-- ARGV[2]: the lease. ARGV[3]: 1 to take a free lock, 0 if other waiters are ahead.
-- Returns the token. If the lock is busy it returns minus the milliseconds until it is free, or 0 if the lock has no expiry.
if holder ~= owner and (holder or ARGV[3] == '0') then
  return not holder and -1 or expiry == -1 and 0 or -1 - math.max(expiry - now, 0)
end
if not grantInReach then
  redis.call('GET', grant) -- No token can be given without the grant, so fail with Redis's error.
end
if token then
  asks = '2'
else
  -- Tokens follow the clock, so that they still rise after Redis has forgotten the grant. They stay below 2^53 until the year 2255.
  last = math.max(micros, last + 1)
  if last >= 2 ^ 53 then
    return {err = "ERR cacheproxy: fencing tokens have reached 2^53: check Redis's clock"}
  end
  token, asks = last, holder and '2' or '1'
end
hold(math.max(now + ARGV[2], holder and expiry or 0))
return token
