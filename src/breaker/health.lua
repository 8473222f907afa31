-- Shares a route's health, which health.rs keeps.

local HEALTH, OLD_FAILURES, OPEN_ROUTES = KEYS[1], KEYS[2], KEYS[3]

local written = compare_and_set(HEALTH)

-- The limiter's script returns this set too, which saves closed routes a separate call.
if written and not ARGS.closed then
  redis.call('SADD', OPEN_ROUTES, ARGS.country)
  if redis.call('PTTL', OPEN_ROUTES) < number('lifetime') * 1000 then
    redis.call('PEXPIRE', OPEN_ROUTES, millis(number('lifetime')))
  end
elseif written or redis.call('EXISTS', HEALTH) == 0 then
  redis.call('SREM', OPEN_ROUTES, ARGS.country)
else
  -- Workers of 0.1.0 keep the causes of failures in a list, the latest first.
  local failures = redis.call('LRANGE', OLD_FAILURES, 0, -1)
  for at = #failures, 1, -1 do
    reply('old_failure', failures[at])
  end
end
return REPLY
