-- Lets one request in the whole fleet probe an open route.

local PROBE, HEALTH = KEYS[1], KEYS[2]

---The fields of a route's health that this script uses.
---@class Health
---@field open boolean
---@field open_until number
---@field probe string The id of the latest probe's lease.
---@field probe_until number
local health = load_state(HEALTH, { open = false, open_until = 0, probe = '', probe_until = 0 })

if not health.open then
  reply('status', 'closed')
elseif NOW < health.open_until then
  reply('status', 'cooling_down')
  reply('wait', health.open_until - NOW)
elseif NOW < health.probe_until and is_held(PROBE, health.probe) then
  reply('status', 'busy')
else
  redis.call('DEL', PROBE)
  grant(PROBE, ARGS.id)
  health.probe = ARGS.id
  health.probe_until = NOW + number('timeout')
  save_state(HEALTH, health, number('lifetime'))
  reply('status', 'granted')
end
return REPLY
