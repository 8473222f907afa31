-- Resets the keys that made another script fail. `ARGS.types` has each key's proper type, in order.

---@type string[]
local mistyped = {}
---@type string[]
local states = {}

local index = 0
for expected in string.gmatch(ARGS.types, '%S+') do
  index = index + 1
  local found = redis.call('TYPE', KEYS[index]).ok
  local is_opaque = expected == 'opaque'
  if found ~= (is_opaque and 'string' or expected) and found ~= 'none' then
    table.insert(mistyped, KEYS[index])
  elseif found == 'string' and not is_opaque then
    table.insert(states, KEYS[index])
  end
end

-- If every key has its type, the fault is inside a packed table.
for _, key in ipairs(#mistyped > 0 and mistyped or states) do
  redis.call('DEL', key)
  reply('reset', key)
end
return REPLY
