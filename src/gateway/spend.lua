-- Adds a worker's bytes to what the fleet has spent. Replies with the total, and with how many
-- workers are spending, the caller included.

---@class Spend
---@field bytes number
---@field workers table<string, number> When each worker last added bytes.
local spend = load_state(KEYS[1], { bytes = 0, workers = {} })

spend.workers[ARGS.worker] = NOW
local workers = 0
for worker, added_at in pairs(spend.workers) do
  if NOW - added_at < number('presence') then
    workers = workers + 1
  else
    spend.workers[worker] = nil
  end
end

-- If Redis has lost the count, the worker restores what it last read.
spend.bytes = math.max(spend.bytes, number('at_least')) + number('bytes')
if number('bytes') > 0 then
  save_state(KEYS[1], spend, number('lifetime'))
end
reply('total', spend.bytes)
reply('workers', workers)
return REPLY
