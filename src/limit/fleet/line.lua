-- The line of workers that wait for a host, by the time at which each joined it.

local LINE, LINE_EXPIRY = KEYS[3], KEYS[4]

---@param id string
local function leave_line(id)
  if redis.call('ZREM', LINE, id) > 0 then
    redis.call('ZREM', LINE_EXPIRY, id)
  end
end

---@param place number From 0.
---@return string|nil id
local function waiter_at(place)
  return redis.call('ZRANGE', LINE, place, place)[1]
end

---@param id string|nil
local function wake(id)
  if id then
    tell(id, id)
  end
end
