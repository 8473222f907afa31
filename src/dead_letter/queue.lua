-- A dead-letter queue. The stream holds one entry per letter, and the index maps keys to entries. A
-- consumer group cannot skip a letter that is not yet due, so claims are leases instead.

local CLAIMS, STREAM, INDEX, HOLDERS = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

-- A claim reads about this many bytes at most, so that a long run of letters that are not due does
-- not block the server. Each entry counts as some bytes besides its letter's.
local SCAN_BYTES, ENTRY_BYTES = 1e6, 1e4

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

local function park()
  local old_id, old = find(ARGS.key)
  -- A call that timed out may have run, and is sent again with the same token.
  if old.token == ARGS.token then
    return
  end
  local count = (tonumber(old.count) or 0) + 1
  local applied = tostring(ARGS.applied ~= nil or old.applied == 'true')
  local due = string.format('%.3f', math.floor((NOW + number('wait')) * 1000) / 1000)
  -- The new entry comes first: a script that fails half way is not undone.
  local id = redis.call(
    'XADD', STREAM, '*',
    'key', ARGS.key, 'count', count, 'applied', applied, 'due', due, 'letter', ARGS.letter,
    'token', ARGS.token
  )
  redis.call('HSET', INDEX, ARGS.key, id)
  if old_id then
    remove(old_id)
  end
end

local function ack()
  local id, fields = find(ARGS.key)
  if id and fields.count == ARGS.count then
    remove(id)
    redis.call('HDEL', INDEX, ARGS.key)
  end
end

---@param id string
---@param fields table<string, string>
---@return boolean
local function is_available(id, fields)
  local due = ARGS.include_early ~= nil or (tonumber(fields.due) or 0) <= NOW
  local safe = ARGS.include_applied ~= nil or fields.applied ~= 'true'
  return due and safe and not is_held(CLAIMS, redis.call('HGET', HOLDERS, id))
end

---Takes the first letter that is available, with an id after `after` and up to `last`.
---@param after string
---@param last string
---@return string status
---@return string reached The id of the last entry that was read.
local function claim(after, last)
  local scanned = 0
  while scanned < SCAN_BYTES do
    local entry = after ~= last and redis.call('XRANGE', STREAM, '(' .. after, last, 'COUNT', 1)[1]
    if not entry then
      return 'end', last
    end
    local fields = fields_of(entry)
    after = entry[1]
    scanned = scanned + ENTRY_BYTES + #(fields.letter or '')
    if is_available(after, fields) then
      redis.call('ZREMRANGEBYSCORE', CLAIMS, '-inf', NOW)
      grant(CLAIMS, ARGS.holder)
      redis.call('HSET', HOLDERS, after, ARGS.holder)
      for _, name in ipairs({ 'count', 'applied', 'due', 'letter' }) do
        reply(name, fields[name] or '')
      end
      return 'letter', after
    end
  end
  return 'more', after
end

if ARGS.operation == 'park' then
  park()
elseif ARGS.operation == 'ack' then
  ack()
elseif ARGS.operation == 'len' then
  reply('len', redis.call('XLEN', STREAM))
else
  local after, last = ARGS.after, ARGS.last
  if last == '' then
    local newest = redis.call('XREVRANGE', STREAM, '+', '-', 'COUNT', 1)[1]
    after = '0-0'
    last = newest and newest[1] or '0-0'
  end
  local status, reached = claim(after, last)
  reply('status', status)
  reply('after', reached)
  reply('last', last)
end
return REPLY
