-- Stores what a worker has learned of how a host treats one tier, or replies with what is stored.

---@class Standing
---@field stage string
---@field barred_until number
local standing = load_state(KEYS[1], { stage = 'untried', barred_until = 0 })

if ARGS.stage then
  standing = { stage = ARGS.stage, barred_until = NOW + number('barred_for') }
  save_state(KEYS[1], standing, number('barred_for') + number('lifetime'))
end
reply('stage', standing.stage)
reply('barred_for', math.max(standing.barred_until - NOW, 0))
return REPLY
