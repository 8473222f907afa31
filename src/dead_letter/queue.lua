-- A dead-letter queue. The stream holds one entry a letter, and the index maps keys to entries.
-- A consumer group cannot pass over a letter that is not yet due, so claims are leases instead.

local CLAIMS, STREAM, INDEX, HOLDERS = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

local operation = ARGV[1]

---@param entry table An entry of XRANGE's reply.
---@return table<string, string>
local function fields_of(entry)
  local fields = {}
  for at = 1, #entry[2], 2 do
    fields[entry[2][at]] = entry[2][at + 1]
  end
  return fields
end

---@param key string
---@return string|nil id
---@return table<string, string> fields
local function find(key)
  local id = redis.call('HGET', INDEX, key)
  local entry = id and redis.call('XRANGE', STREAM, id, id)[1]
  return id or nil, entry and fields_of(entry) or {}
end

---@param id string
local function remove(id)
  redis.call('XDEL', STREAM, id)
  redis.call('HDEL', HOLDERS, id)
end

if operation == 'park' then
  local key = ARGV[2]
  local old_id, old = find(key)
  local count = (tonumber(old.count) or 0) + 1
  local applied = tostring(ARGV[3] == 'true' or old.applied == 'true')
  local due = string.format('%.3f', math.floor((NOW + number(4)) * 1000) / 1000)
  -- The new entry comes first: a script that fails half way is not undone.
  local id = redis.call(
    'XADD', STREAM, '*', 'key', key, 'count', count, 'applied', applied, 'due', due, 'letter', ARGV[5]
  )
  redis.call('HSET', INDEX, key, id)
  if old_id then
    remove(old_id)
  end
  return reply()
elseif operation == 'ack' then
  local id, fields = find(ARGV[2])
  if id and fields.count == ARGV[3] then
    remove(id)
    redis.call('HDEL', INDEX, ARGV[2])
  end
  return reply()
elseif operation == 'len' then
  return reply(redis.call('XLEN', STREAM))
end

local holder, after, last = ARGV[2], ARGV[3], ARGV[4]
if last == '' then
  local newest = redis.call('XREVRANGE', STREAM, '+', '-', 'COUNT', 1)[1]
  after, last = '0-0', newest and newest[1] or '0-0'
end
-- A bounded scan, so that a long run of letters that are not due does not block the server.
local effort = 0
while effort < 1e6 do
  local entry = after ~= last and redis.call('XRANGE', STREAM, '(' .. after, last, 'COUNT', 1)[1]
  if not entry then
    return reply('end', last, last)
  end
  local fields = fields_of(entry)
  after, effort = entry[1], effort + 1e4 + #(fields.letter or '')
  if ((tonumber(fields.due) or 0) <= NOW or ARGV[6] == 'true')
    and (fields.applied ~= 'true' or ARGV[5] == 'true')
    and not is_held(CLAIMS, redis.call('HGET', HOLDERS, after))
  then
    redis.call('ZREMRANGEBYSCORE', CLAIMS, '-inf', NOW)
    grant(CLAIMS, holder)
    redis.call('HSET', HOLDERS, after, holder)
    return reply('letter', after, last, fields.count or '', fields.applied or '', fields.due or '', fields.letter or '')
  end
end
return reply('more', after, last)
