-- Grants a request a slot and a send time, or returns what it must wait for.

local WORKERS = KEYS[5]
-- A waiter asks again this often even if nobody wakes it, and loses its place if it does not.
local POLL, PATIENCE = 0.5, 1.5
-- Timers fire a little late. A send this soon after its time keeps the schedule.
local LATENESS = 0.005

local id = ARGS.id

---@param presence number For how many seconds a worker counts as using the host.
local function take_census(presence)
  redis.call('ZADD', WORKERS, NOW, worker_of(id))
  redis.call('ZREMRANGEBYSCORE', WORKERS, '-inf', NOW - presence)
  redis.call('PEXPIRE', WORKERS, millis(presence))
  reply('workers', redis.call('ZCARD', WORKERS))
end

---Replies with what is gone of the caller's latest grant, and cannot have expired yet.
---@param gate Gate
local function check_witness(gate)
  local age = NOW - number('witness_at')
  if age < number('lease') and not redis.call('ZSCORE', SLOTS, ARGS.witness) then
    reply('lost_slot', 'true')
  end
  if age < number('lifetime') and gate.stamp ~= number('witness_stamp') then
    reply('lost_gate', 'true')
  end
end

---Applies a change of the caller's limits.
---@param gate Gate
---@return boolean changed
local function adjust(gate)
  local debt = gate.due[SET_RATE] - NOW
  local old, new = gate.interval, interval_of(number('rate'))
  local changed = old ~= new
  gate.interval = new
  if old > 0 then
    gate.due[SET_RATE] = gate.due[SET_RATE] + (new - old)
  end
  if debt > 0 and new < old then
    gate.due[SET_RATE] = math.min(gate.due[SET_RATE], NOW + debt * new / old)
  end
  if not ARGS.adaptive and (gate.pace.pace > 0 or gate.slots) then
    allow(gate, 0, nil)
    changed = true
  end
  if not ARGS.follow_quota and gate.quota then
    gate.quota = nil
    changed = true
  end
  return changed
end

---When a request may be sent with `open` others in flight, or nil if one of those must end first.
---@param gate Gate
---@param open number
---@return number|nil
local function next_turn(gate, open)
  if open >= math.min(number('concurrency'), gate.slots or math.huge) then
    return nil
  end
  local burst = (number('burst') - 1) * gate.interval
  local due = math.max(gate.due[SET_RATE] - burst, gate.due[ALLOWANCE], NOW)
  local quota = gate.quota
  if quota and NOW < quota.resets and open >= quota.left then
    return math.max(due, quota.resets)
  elseif quota and open >= quota.size then
    return nil
  end
  return due
end

---@param gate Gate
---@param at number
local function send(gate, at)
  local due = {}
  for schedule, interval in ipairs({ gate.interval, interval_of(gate.pace.pace) }) do
    local from = at - gate.due[schedule] <= LATENESS and gate.due[schedule] or at
    due[schedule] = interval > 0 and from + interval or 0
  end
  gate.due_before = gate.due
  gate.due = due
  gate.pace.sent = gate.pace.sent + 1
end

---@param gate Gate
---@param at number
---@param open number
local function reply_with_ticket(gate, at, open)
  reply('status', 'go')
  reply('number', gate.pace.sent)
  reply('at', at)
  reply('beside', open)
  reply('now', NOW)
  reply('stamp', gate.stamp)
  if at > NOW then
    reply('wait', at - NOW)
  end
  if gate.pace.pace > 0 then
    reply('pace', gate.pace.pace)
  end
  if gate.slots then
    reply('slots', gate.slots)
  end
  if gate.quota then
    reply('has_quota', 'true')
  end
end

---@param wait number
local function wait_in_line(wait)
  redis.call('ZADD', LINE, 'NX', NOW, id)
  redis.call('ZADD', LINE_EXPIRY, NOW + PATIENCE, id)
  redis.call('PEXPIRE', LINE, millis(PATIENCE))
  redis.call('PEXPIRE', LINE_EXPIRY, millis(PATIENCE))
  reply('status', 'wait')
  reply('wait', math.min(wait, POLL))
end

---How many waiters are ahead of the caller, once the dead have been removed.
---@return number
local function count_ahead()
  for _, dead in ipairs(redis.call('ZRANGEBYSCORE', LINE_EXPIRY, '-inf', NOW)) do
    leave_line(dead)
  end
  return redis.call('ZRANK', LINE, id) or redis.call('ZCARD', LINE)
end

---@param gate Gate
---@return boolean admitted
local function admit(gate)
  if NOW < gate.refused_until or NOW < gate.paused_until then
    leave_line(id)
    wake(waiter_at(0))
    if NOW < gate.refused_until then
      reply('status', 'refused')
      reply('lasts', gate.refused_until - NOW)
      reply('wait', gate.come_back - NOW)
    else
      reply('status', 'paused')
      reply('wait', gate.paused_until - NOW)
    end
    return false
  end

  local first = waiter_at(0)
  local ahead = first and count_ahead() or 0
  redis.call('ZREMRANGEBYSCORE', SLOTS, '-inf', NOW)
  local open = redis.call('ZCARD', SLOTS)
  local interval = math.max(gate.interval, interval_of(gate.pace.pace))
  -- Leave a slot and a send time for each waiter that is ahead.
  local turn = next_turn(gate, open + ahead)
  if not turn then
    wait_in_line(POLL)
    return false
  end
  local too_early_by = turn + ahead * interval - (NOW + number('horizon'))
  if too_early_by > 0 then
    wait_in_line(too_early_by)
    return false
  end

  send(gate, turn)
  grant(SLOTS, id)
  if first then
    leave_line(id)
  end
  if first == id and open + 1 < number('concurrency') then
    wake(waiter_at(0))
  end
  reply_with_ticket(gate, turn, open)
  return true
end

if ARGS.census then
  take_census(number('census'))
end
local gate = load_gate()
if ARGS.witness then
  check_witness(gate)
end
local adjusted = adjust(gate)
if admit(gate) or adjusted then
  save_gate(gate)
end
return REPLY
