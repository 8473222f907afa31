-- Enforces when a host's next request may be sent. gate.rs does the same in memory, and explains
-- each step. Nothing here decides the pace: publish.lua writes what the controller allows.

local SLOTS, GATE = KEYS[1], KEYS[2]
-- The two schedules in `due`.
local SET_RATE, ALLOWANCE = 1, 2

---@class Quota
---@field left number
---@field resets number
---@field size number
---@field heard_at number

---@class Pace
---@field pace number Requests per second that are allowed, or 0 for no limit.
---@field sent number How many tickets have been issued.

---@class Gate
---@field pace Pace
---@field slots number|nil Concurrent requests that are allowed.
---@field due number[]
---@field due_before number[]
---@field interval number
---@field paused_until number
---@field refused_until number
---@field come_back number
---@field quota Quota|nil
---@field stamp number When the gate was made, or an eviction was last reported.

---@return Gate
local function load_gate()
  local gate = load_state(GATE, {
    interval = 0, paused_until = 0, refused_until = 0, come_back = 0, stamp = NOW,
  })
  gate.due = gate.due or { 0, 0 }
  gate.due_before = gate.due_before or { 0, 0 }
  gate.pace = gate.pace or { pace = 0, sent = 0 }
  return gate
end

---@param gate Gate
local function save_gate(gate)
  local stopped_until = math.max(gate.paused_until, gate.refused_until)
  local binds_until = math.max(stopped_until, gate.due[SET_RATE], gate.due[ALLOWANCE], NOW)
  save_state(GATE, gate, binds_until - NOW + number('lifetime'))
end

---Seconds between requests, or 0 for no limit.
---@param rate number
---@return number
local function interval_of(rate)
  return rate > 0 and 1 / rate or 0
end

---@param gate Gate
---@param pace number
---@param slots number|nil
local function allow(gate, pace, slots)
  local old, new = interval_of(gate.pace.pace), interval_of(pace)
  local moved = gate.due[ALLOWANCE] + new - old
  gate.pace.pace = pace
  gate.slots = slots
  if new == 0 then
    gate.due[ALLOWANCE] = 0
  elseif new > old then
    gate.due[ALLOWANCE] = math.max(moved, NOW + new)
  else
    gate.due[ALLOWANCE] = moved
  end
end
