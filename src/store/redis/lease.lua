-- Renews or ends a lease, or checks that the server takes writes.

local LEASES = KEYS[1]

if ARGS.operation == 'end' then
  redis.call('ZREM', LEASES, ARGS.id)
elseif ARGS.operation == 'check' then
  grant(LEASES, ARGS.id)
  reply('now', NOW)
elseif is_held(LEASES, ARGS.id) then
  -- A lease that has expired is not renewed: its place may be someone else's by now. A server that
  -- is full lets a script go on writing once it has removed something.
  redis.call('ZREM', LEASES, ARGS.id)
  grant(LEASES, ARGS.id)
end
return REPLY
