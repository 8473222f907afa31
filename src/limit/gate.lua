-- When a host's next request may leave. The twin of gate.rs, which explains each step.

local LATENESS, HOPELESS_FOR = 0.005, 30

---@class Limit
---@field concurrency number
---@field rate number|nil
---@field burst number
---@field adaptive boolean
---@field max_pause number

---@class Quota
---@field left number
---@field resets number
---@field size number
---@field heard_at number

---@class Gate
---@field pace Pace
---@field due number[] Under the set rate, and under the adaptive pace.
---@field due_before number[]
---@field interval number Of the set rate that `due` was worked out under.
---@field paused_until number
---@field refused_until number
---@field come_back number
---@field only_rate_since number|nil
---@field quota Quota|nil

---@return Gate
local function new_gate()
  return {
    pace = new_pace(0), due = { 0, 0 }, due_before = { 0, 0 }, interval = 0,
    paused_until = 0, refused_until = 0, come_back = 0,
  }
end

---@param rate number|nil
---@return number
local function interval(rate)
  return rate and rate > 0 and 1 / rate or 0
end

---@param gate Gate
---@param limit Limit
local function adjust(gate, limit)
  local debt, old, new = gate.due[1] - NOW, gate.interval, interval(limit.rate)
  gate.due[1], gate.interval = gate.due[1] + new - old, new
  if debt > 0 and new < old then
    gate.due[1] = math.min(gate.due[1], NOW + debt * new / old)
  end
  if not limit.adaptive then
    gate.pace.pace, gate.due[2] = 0, 0
  end
end

---When a request may leave beside `open` others, or nil if one of those must end first.
---@param gate Gate
---@param limit Limit
---@param open number
---@return number|nil
local function next_turn(gate, limit, open)
  local quota = gate.quota
  local due = math.max(gate.due[1] - (limit.burst - 1) * interval(limit.rate), gate.due[2])
  if open >= limit.concurrency then
    return nil
  elseif quota and NOW < quota.resets and open >= quota.left then
    return math.max(due, quota.resets)
  elseif quota and open >= quota.size then
    return nil
  end
  return due
end

---@param gate Gate
---@param limit Limit
---@return Ticket
local function send(gate, limit)
  local due = {}
  for at, span in ipairs({ interval(limit.rate), interval(gate.pace.pace) }) do
    local from = NOW - gate.due[at] <= LATENESS and gate.due[at] or NOW
    due[at] = span > 0 and from + span or 0
  end
  gate.due_before, gate.due = gate.due, due
  return pace_send(gate.pace)
end

---@param gate Gate
---@param lasts number
---@param come_back number
local function refuse(gate, lasts, come_back)
  gate.refused_until = math.max(gate.refused_until, NOW + lasts)
  gate.come_back = math.max(gate.come_back, NOW + come_back)
end

---@param gate Gate
---@param limit Limit
---@param wait number
---@return number wait The wait if it starts a pause, or else 0.
local function pause_for(gate, limit, wait)
  local starts = NOW >= math.max(gate.paused_until, gate.refused_until)
  if wait > limit.max_pause then
    refuse(gate, limit.max_pause, wait)
  elseif NOW + wait > gate.paused_until then
    gate.pace.paused = gate.pace.paused + NOW + wait - math.max(gate.paused_until, NOW)
    gate.paused_until = NOW + wait
  end
  return starts and wait or 0
end

---@param gate Gate
---@param limit Limit
---@param ticket Ticket
---@param left number|nil
---@param reset number
---@return number pause
local function hear(gate, limit, ticket, left, reset)
  local quota = gate.quota
  if not left then
    if quota then
      quota.left = math.max(quota.left - 1, 0)
      gate.quota = NOW < quota.resets and quota or nil
    end
    return 0
  end
  local size = math.max(quota and quota.size or 0, left + 1)
  if quota and ticket.number <= quota.heard_at and NOW < quota.resets then
    quota.left, quota.size = math.min(quota.left, left), size
  else
    local resets = NOW + math.min(reset, limit.max_pause)
    gate.quota = { left = left, resets = resets, size = size, heard_at = gate.pace.sent }
  end
  return pause_for(gate, limit, left == 0 and reset or 0)
end

---@param gate Gate
---@param limit Limit
---@param ticket Ticket
---@param outcome string
---@param seconds number The wait that was asked for, or the time until the quota resets.
---@param left number|nil
---@return number pause
---@return boolean slowed
local function settle(gate, limit, ticket, outcome, seconds, left)
  if outcome == 'answered' then
    local before = interval(gate.pace.pace)
    gate.only_rate_since, gate.pace = nil, pace_accept(gate.pace, ticket)
    gate.due[2] = gate.due[2] + interval(gate.pace.pace) - before
    return hear(gate, limit, ticket, left, seconds), false
  elseif outcome == 'rate' then
    local slowed = limit.adaptive and pace_refuse(gate.pace, ticket, math.min(seconds, limit.max_pause))
    if slowed then
      gate.due[2] = NOW + interval(gate.pace.pace)
    end
    gate.only_rate_since = gate.only_rate_since or NOW
    if NOW - gate.only_rate_since >= 2 * limit.max_pause then
      refuse(gate, HOPELESS_FOR, math.max(seconds, HOPELESS_FOR))
    end
    if seconds == 0 and not limit.adaptive then
      seconds = math.min(limit.max_pause, 1)
    end
    return pause_for(gate, limit, seconds), slowed
  elseif ticket.number == gate.pace.sent then
    gate.due = gate.due_before
    gate.pace.sent, gate.pace.recent = gate.pace.sent - 1, math.max(gate.pace.recent - 1, 0)
  end
  return 0, false
end

---@param gate Gate
---@return number
local function binds_until(gate)
  return math.max(gate.paused_until, gate.refused_until, gate.due[1], gate.due[2])
end
