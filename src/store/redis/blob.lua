-- Stores a value for a time, or replies with the one that is stored.

if ARGS.value then
  redis.call('SET', KEYS[1], ARGS.value, 'PX', millis(number('lifetime')))
  return REPLY
end
local value = redis.call('GET', KEYS[1])
if value then
  REPLY = { 'value', value }
end
return REPLY
