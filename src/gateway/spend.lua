-- Adds a worker's bytes to what the fleet has spent, and replies with the total.

local bytes, at_least, lifetime = number(1), number(2), number(3)

---@class Spend
---@field bytes number
local spend = load_state(KEYS[1], { bytes = 0 })

-- If Redis has lost the count, the worker restores what it last heard.
spend.bytes = math.max(spend.bytes, at_least) + bytes
if bytes > 0 then
  save_state(KEYS[1], spend, lifetime)
end
return reply(spend.bytes)
