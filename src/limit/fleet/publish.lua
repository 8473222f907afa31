-- Stores a host's pace controller, and updates the gate's allowance.

local CONTROLLER = KEYS[5]

local gate = load_gate()
local pace, slots = number('pace'), tonumber(ARGS.slots)

local written = compare_and_set(CONTROLLER)
if written and (pace ~= gate.pace.pace or slots ~= gate.slots) then
  local loosens = interval_of(pace) < interval_of(gate.pace.pace) or slots ~= gate.slots
  allow(gate, pace, slots)
  save_gate(gate)
  if loosens then
    wake(waiter_at(0))
  end
end
return REPLY
