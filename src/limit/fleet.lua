-- Admits a request to a host, or takes its outcome. It follows pace.lua and gate.lua.

local SLOTS, GATE, LINE, LINE_EXPIRY, OPEN_ROUTES = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
-- A waiter asks again this often even if nobody wakes it, and loses its place if it does not.
local POLL, PATIENCE = 0.5, 1.5

local operation, id = ARGV[1], ARGV[2]
---@type Limit
local limit = {
  concurrency = number(3),
  rate = tonumber(ARGV[4]),
  burst = number(5),
  adaptive = ARGV[6] == 'true',
  max_pause = number(7),
}
local gate = load_state(GATE, new_gate())
local adjusted = gate.interval ~= interval(limit.rate)
-- An outcome comes with the limits of its admission, which may have changed since.
if operation == 'admit' then
  adjust(gate, limit)
end

local function save()
  save_state(GATE, gate, math.max(binds_until(gate) - NOW, 0) + number(8))
end

---@param waiter string
local function leave_line(waiter)
  if redis.call('ZREM', LINE, waiter) > 0 then
    redis.call('ZREM', LINE_EXPIRY, waiter)
  end
end

---@return string|nil
local function first_in_line()
  return redis.call('ZRANGE', LINE, 0, 0)[1]
end

local function wake_first()
  local first = first_in_line()
  if first then
    redis.pcall('PUBLISH', CHANNELS .. string.match(first, '^[^:]*'), first)
  end
end

---@return string[]
local function admit()
  if NOW < gate.refused_until or NOW < gate.paused_until then
    leave_line(id)
    wake_first()
    if NOW < gate.refused_until then
      return reply('refused', gate.refused_until - NOW, gate.come_back - NOW)
    end
    return reply('paused', gate.paused_until - NOW)
  end

  local ahead = 0
  local has_line = first_in_line() ~= nil
  if has_line then
    for _, dead in ipairs(redis.call('ZRANGEBYSCORE', LINE_EXPIRY, '-inf', NOW)) do
      leave_line(dead)
    end
    ahead = redis.call('ZRANK', LINE, id) or redis.call('ZCARD', LINE)
  end
  redis.call('ZREMRANGEBYSCORE', SLOTS, '-inf', NOW)
  local open = redis.call('ZCARD', SLOTS)
  -- Slots can be shared out down the line, but a turn on the schedule is the first one's.
  local scheduled = limit.rate or gate.pace.pace > 0
  local due = (ahead == 0 or not scheduled) and next_turn(gate, limit, open + ahead)

  if due and due <= NOW then
    local ticket = send(gate, limit)
    save()
    grant(SLOTS, id)
    if has_line then
      leave_line(id)
      if open + 1 < limit.concurrency then
        wake_first()
      end
    end
    return reply('go', ticket.number, ticket.at, unpack(redis.call('SMEMBERS', OPEN_ROUTES)))
  end
  if adjusted then
    save()
  end
  redis.call('ZADD', LINE, 'NX', NOW, id)
  redis.call('ZADD', LINE_EXPIRY, NOW + PATIENCE, id)
  redis.call('PEXPIRE', LINE, millis(PATIENCE))
  redis.call('PEXPIRE', LINE_EXPIRY, millis(PATIENCE))
  return reply('wait', due and math.min(due - NOW, POLL) or POLL)
end

if operation == 'admit' then
  return admit()
end

local outcome = ARGV[9]
local pause, slowed = 0, false
if outcome ~= 'unknown' then
  local ticket = { number = number(10), at = number(11) }
  pause, slowed = settle(gate, limit, ticket, outcome, number(12), tonumber(ARGV[13]))
  save()
end
if operation == 'end' and redis.call('ZREM', SLOTS, id) == 0 then
  leave_line(id)
end
wake_first()

local pace = limit.rate or 0
if gate.pace.pace > 0 then
  pace = math.min(gate.pace.pace, limit.rate or math.huge)
end
return reply(pause, slowed and 1 or 0, pace)
