-- Credits first attempts to a host's budgets, and perhaps spends one retry. The twin of budget.rs.

local earned, spend, window, reserve, refill = number(1), ARGV[2], number(5), number(6), number(7)

---@class Account
---@field credit number
---@field drawn number How much of the reserve is gone.
---@field at number As of when.

---@type table<string, Account>
local budget = load_state(KEYS[1], {
  transient = { credit = 0, drawn = 0, at = 0 },
  identity = { credit = 0, drawn = 0, at = 0 },
})

for class, share in pairs({ transient = number(3), identity = number(4) }) do
  budget[class].credit = math.min(budget[class].credit + earned * share, window * share)
end

local account, allowed = budget[spend], false
if account and account.credit >= 1 - 1e-9 then
  account.credit, allowed = account.credit - 1, true
elseif account then
  local drawn = math.max(account.drawn - (NOW - account.at) * refill, 0) + 1
  if drawn <= reserve + 1e-9 then
    account.drawn, account.at, allowed = drawn, NOW, true
  end
end

save_state(KEYS[1], budget, number(8))
return reply(allowed and 'yes' or 'no')
