-- Finds the pace that a site tolerates. The twin of pace.rs, which explains each step.

local MARGIN, SLOWEST, FASTEST, QUIET, STRIKES = 0.95, 0.1, 1e5, 15, 4

---@class Ticket
---@field number number
---@field at number

---@class Pace
---@field pace number 0 until the first refusal.
---@field sent number
---@field base number
---@field since Ticket
---@field refusals number
---@field paused number
---@field stepped_at number
---@field unsure boolean
---@field accepted number
---@field resumes number
---@field pause number
---@field strikes number
---@field last_refusal number
---@field lone_step_taken boolean
---@field noise number
---@field recent number
---@field last_send number

---@param sent number
---@return Pace
local function new_pace(sent)
  return {
    pace = 0, sent = sent, base = 0, since = { number = sent, at = NOW }, refusals = 0, paused = 0,
    stepped_at = 0, unsure = false, accepted = 0, resumes = 0, pause = 0, strikes = 0,
    last_refusal = 0, lone_step_taken = false, noise = 0, recent = 0, last_send = 0,
  }
end

---@param p Pace
---@return Ticket
local function pace_send(p)
  if p.pace > 0 then
    p.recent, p.last_send = p.recent * math.exp(math.min(p.last_send - NOW, 0)) + 1, NOW
  end
  p.sent = p.sent + 1
  return { number = p.sent, at = NOW }
end

---@param p Pace
---@param refused number
local function listen(p, refused)
  if not p.unsure and p.pace < p.base then
    p.noise = math.min(p.noise + (refused - p.noise) / 100, 0.1)
  end
end

---@param p Pace
---@param ticket Ticket
---@return Pace
local function pace_accept(p, ticket)
  if p.pace == 0 or ticket.number <= p.stepped_at then
    return p
  end
  p.strikes = math.max(p.strikes - 0.05 - 3 * p.noise, 0)
  listen(p, 0)
  p.accepted = p.accepted + 1
  if p.unsure then
    p.pace = p.pace + math.min(p.pace, 0.5)
  else
    local x = math.min(p.accepted / 5, math.max(NOW - p.resumes, 0) / math.max(p.pause, 1))
    p.pace = p.base * (MARGIN + 0.005 * x + (x / 50) ^ 3)
  end
  return p.pace > FASTEST and new_pace(p.sent) or p
end

---@param p Pace
---@param ticket Ticket
---@param wait number
local function step(p, ticket, wait)
  local accepted = math.max(ticket.number - p.since.number - p.refusals, 0)
  local time = ticket.at - p.since.at
  local base = (accepted + 1) / math.max(time + wait, 1)
  if p.pace > 0 then
    local running = math.max(time - 0.75 * p.paused, 0)
    local floor = accepted > 0 and math.min(p.pace, math.max(p.recent, 1)) / 2 or 0
    base = math.max((accepted + 1) / (running + 1 / p.pace) / (1 - p.noise), floor)
  end
  p.unsure = p.pace == 0 or accepted == 0
  p.base = math.max(base, SLOWEST)
  p.pace = MARGIN * p.base
  p.since, p.stepped_at = ticket, p.sent
  p.refusals, p.paused, p.accepted = 0, 0, 0
  p.resumes, p.pause = NOW + wait, wait
end

---@param p Pace
---@param ticket Ticket
---@param wait number
---@return boolean stepped
local function pace_refuse(p, ticket, wait)
  local quiet = NOW - p.last_refusal > QUIET
  p.refusals, p.last_refusal = p.refusals + 1, NOW
  if p.pace > 0 then
    if ticket.number <= p.stepped_at then
      return false
    end
    listen(p, 1)
    p.strikes = math.min(p.strikes + math.max(wait, 1), STRIKES + 1)
    local sure = quiet or p.strikes > STRIKES
    if not sure and (wait == 0 or p.lone_step_taken) then
      return false
    end
    p.lone_step_taken = not sure
  end
  step(p, ticket, wait)
  return true
end
