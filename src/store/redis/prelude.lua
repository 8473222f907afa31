-- What every script starts with. The handle puts two arguments after the script's own:
-- the start of the workers' channel names, and how long a lease lasts.

local clock = redis.call('TIME')

---Seconds on Redis's clock, the only one that the fleet uses.
---@type number
local NOW = clock[1] + clock[2] / 1e6
---@type string
local CHANNELS = ARGV[#ARGV - 1]
---@type number
local LEASE = tonumber(ARGV[#ARGV]) or 0

---@param at integer
---@return number
local function number(at)
  return tonumber(ARGV[at]) or 0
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
  for name, value in pairs(packed and cmsgpack.unpack(packed) or {}) do
    fresh[name] = value
  end
  return fresh
end

---@param key string
---@param state table
---@param seconds number
local function save_state(key, state, seconds)
  redis.call('SET', key, cmsgpack.pack(state), 'PX', millis(seconds))
end

---Puts a lease in a sorted set that is scored by expiry.
---@param key string
---@param id string
local function grant(key, id)
  redis.call('ZADD', key, NOW + LEASE, id)
  redis.call('PEXPIRE', key, millis(2 * LEASE))
end

---@param key string
---@param id string|false|nil
---@return boolean
local function is_held(key, id)
  return (id and tonumber(redis.call('ZSCORE', key, id)) or 0) > NOW
end

---Redis would cut a number to an integer, so every value goes back as text.
---@param ... string|number
---@return string[]
local function reply(...)
  local values = { ... }
  for at, value in ipairs(values) do
    if type(value) == 'number' then
      values[at] = string.format('%.17g', value)
    end
  end
  return values
end
