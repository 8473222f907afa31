-- Shares a route's health, which health.rs keeps.

local HEALTH, OPEN_ROUTES = KEYS[1], KEYS[2]

local written = compare_and_set(HEALTH)

-- The limiter's script returns this set too, which saves closed routes a separate call.
if written and not ARGS.closed then
  redis.call('SADD', OPEN_ROUTES, ARGS.country)
  if redis.call('PTTL', OPEN_ROUTES) < number('lifetime') * 1000 then
    redis.call('PEXPIRE', OPEN_ROUTES, millis(number('lifetime')))
  end
elseif written or redis.call('EXISTS', HEALTH) == 0 then
  redis.call('SREM', OPEN_ROUTES, ARGS.country)
end
return REPLY
