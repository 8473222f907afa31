-- Adds a worker's bytes to what the fleet has spent, and replies with the total.

---@class Spend
---@field bytes number
local spend = load_state(KEYS[1], { bytes = 0 })

-- If Redis has lost the count, the worker restores what it last read.
spend.bytes = math.max(spend.bytes, number('at_least')) + number('bytes')
if number('bytes') > 0 then
  save_state(KEYS[1], spend, number('lifetime'))
end
reply('total', spend.bytes)
return REPLY
