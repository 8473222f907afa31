-- Renews or ends a lease, or checks that the server takes writes.

local operation, id = ARGV[1], ARGV[2]

if operation == 'end' then
  redis.call('ZREM', KEYS[1], id)
elseif operation == 'check' then
  grant(KEYS[1], id)
elseif is_held(KEYS[1], id) then
  -- A lease that has expired stays so: its place may be someone else's by now.
  -- A server that is full lets a script go on writing once it has removed something.
  redis.call('ZREM', KEYS[1], id)
  grant(KEYS[1], id)
end
return reply()
