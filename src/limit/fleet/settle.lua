-- Takes a request's result, and frees its slot.

local max_pause = number('max_pause')

---@param gate Gate
---@param lasts number
---@param wait number
local function refuse(gate, lasts, wait)
  if NOW >= gate.refused_until then
    gate.come_back = 0
  end
  gate.refused_until = math.max(gate.refused_until, NOW + lasts)
  gate.come_back = math.max(gate.come_back, NOW + wait)
end

---@param gate Gate
---@param wait number
local function pause(gate, wait)
  if wait <= 0 then
    return
  end
  if NOW >= math.max(gate.paused_until, gate.refused_until) then
    reply('pause', wait)
  end
  if NOW + wait > gate.paused_until then
    -- A request that has a slot may not have been sent yet.
    for _, holder in ipairs(redis.call('ZRANGE', SLOTS, 0, -1)) do
      tell(holder, holder .. ' ' .. wait)
    end
  end
  if wait > max_pause then
    refuse(gate, max_pause, wait)
  else
    gate.paused_until = math.max(gate.paused_until, NOW + wait)
  end
end

---@param gate Gate
---@param left number
---@param reset number
local function hear_quota(gate, left, reset)
  local quota = gate.quota
  local size = math.max(quota and quota.size or 0, left + 1)
  if quota and number('number') <= quota.heard_at and NOW < quota.resets then
    quota.left = math.min(quota.left, left)
    quota.size = size
  else
    local resets = NOW + math.min(reset, max_pause)
    gate.quota = { left = left, resets = resets, size = size, heard_at = gate.pace.sent }
  end
  pause(gate, left == 0 and reset or 0)
end

---@param gate Gate
local function count_answer(gate)
  local quota = gate.quota
  if quota and NOW < quota.resets then
    quota.left = math.max(quota.left - 1, 0)
  else
    gate.quota = nil
  end
end

---@param gate Gate
local function settle(gate)
  if ARGS.report == 'quota' then
    hear_quota(gate, number('left'), number('reset'))
  elseif ARGS.report == 'answered' then
    count_answer(gate)
  elseif ARGS.report == 'pause' then
    local wait, refuse_for = number('wait'), number('refuse_for')
    if refuse_for > 0 then
      refuse(gate, refuse_for, math.max(wait, refuse_for))
    end
    pause(gate, wait)
  elseif ARGS.report == 'eviction' then
    gate.stamp = NOW
  elseif number('number') == gate.pace.sent then
    gate.due = { unpack(gate.due_before) }
    gate.pace.sent = math.max(gate.pace.sent - 1, 0)
  end
end

if ARGS.ends and redis.call('ZREM', SLOTS, ARGS.ends) == 0 then
  leave_line(ARGS.ends)
end
if ARGS.report then
  local gate = load_gate()
  settle(gate)
  save_gate(gate)
end

local first = waiter_at(0)
if first then
  wake(first)
  -- Each free slot has a waiter. Those before the last were woken when theirs was freed.
  local free = number('concurrency') - redis.call('ZCARD', SLOTS)
  if free > 1 and free <= redis.call('ZCARD', LINE) then
    wake(waiter_at(free - 1))
  end
end
return REPLY
