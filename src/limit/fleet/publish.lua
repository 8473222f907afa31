-- Stores a host's pace controller, and updates the gate's allowance.

local CONTROLLER = KEYS[5]
-- A worker of 0.1.0 computes its pace as this share of `base`.
local MARGIN = 0.95

local gate = load_gate()
local state = gate.pace
local pace, slots = number('pace'), tonumber(ARGS.slots)

local has_foreign_step = state.pace > 0 and state.stepped_at ~= number('inherited_step')
if has_foreign_step then
  reply('inherited_pace', state.pace)
  reply('inherited_step', state.stepped_at)
  reply('inherited_at', NOW)
end

local written = compare_and_set(CONTROLLER, has_foreign_step)
if written and (pace ~= state.pace or slots ~= gate.slots) then
  local loosens = interval_of(pace) < interval_of(state.pace) or slots ~= gate.slots
  allow(gate, pace, slots)
  -- These make a worker of 0.1.0 keep to the pace too.
  state.base = pace / MARGIN
  state.accepted = 0
  state.resumes = NOW
  state.unsure = false
  save_gate(gate)
  if loosens then
    wake(waiter_at(0))
  end
end
return REPLY
