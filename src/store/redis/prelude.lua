-- What every script starts with.

---The call's arguments, which arrive as names and values in turn.
---@type table<string, string>
local ARGS = {}
for at = 1, #ARGV, 2 do
  ARGS[ARGV[at]] = ARGV[at + 1]
end

local clock = redis.call('TIME')
---Seconds on Redis's clock, the only one that the fleet uses. A test can pass another time.
---@type number
local NOW = tonumber(ARGS.now) or clock[1] + clock[2] / 1e6

---An argument as a number. A missing one is 0.
---@param name string
---@return number
local function number(name)
  return tonumber(ARGS[name]) or 0
end

---The reply, as names and values in turn. A script ends with `return REPLY`.
---@type string[]
local REPLY = {}

---Adds a field to the reply. Redis would truncate a number, so it is sent as text.
---@param name string
---@param value string|number
local function reply(name, value)
  REPLY[#REPLY + 1] = name
  REPLY[#REPLY + 1] = type(value) == 'number' and string.format('%.17g', value) or tostring(value)
end

---@param seconds number
---@return string
local function millis(seconds)
  return string.format('%d', math.ceil(math.min(math.max(seconds, 0.001), 1e9) * 1000))
end

---Reads a table, taking what it lacks from `fresh`.
---@generic T: table
---@param key string
---@param fresh T
---@return T
local function load_state(key, fresh)
  local packed = redis.call('GET', key)
  if not packed then
    return fresh
  end
  local state = cmsgpack.unpack(packed)
  for name, value in pairs(fresh) do
    if state[name] == nil then
      state[name] = value
    end
  end
  return state
end

---@param key string
---@param state table
---@param seconds number
local function save_state(key, state, seconds)
  redis.call('SET', key, cmsgpack.pack(state), 'PX', millis(seconds))
end

---Writes `ARGS.state` for `ARGS.lifetime` seconds, if the key still holds `ARGS.expected`.
---Otherwise replies with what it holds. With no `ARGS.state`, it only compares.
---@param key string
---@return boolean written
local function compare_and_set(key)
  local stored = redis.call('GET', key) or ''
  if stored ~= ARGS.expected then
    reply('state', stored)
    return false
  end
  if ARGS.state then
    redis.call('SET', key, ARGS.state, 'PX', millis(number('lifetime')))
  end
  return ARGS.state ~= nil
end

---Puts a lease in a sorted set that is scored by expiry.
---@param key string
---@param id string
local function grant(key, id)
  local lease = number('lease')
  redis.call('ZADD', key, NOW + lease, id)
  redis.call('PEXPIRE', key, millis(2 * lease))
end

---@param key string
---@param id string|false|nil
---@return boolean
local function is_held(key, id)
  return (id and tonumber(redis.call('ZSCORE', key, id)) or 0) > NOW
end

---The name of the worker that a lease belongs to.
---@param id string
---@return string
local function worker_of(id)
  return string.match(id, '^[^:]*')
end

---Sends a message to the worker that has the lease `id`. An ACL may forbid that, which is harmless.
---@param id string
---@param message string
local function tell(id, message)
  redis.pcall('PUBLISH', ARGS.channels .. worker_of(id), message)
end
