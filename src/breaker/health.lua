-- Admits a request to a route, or counts its result. The twin of health.rs.

local PROBE, HEALTH, FAILURES, OPEN_ROUTES = KEYS[1], KEYS[2], KEYS[3], KEYS[4]

local operation, country, memory, cooldown, id = ARGV[1], ARGV[2], number(3), number(4), ARGV[5]

---@class Health
---@field window string One character a result, the latest last; '1' for a failure.
---@field streak number
---@field degraded boolean
---@field only_rate_since number 0 if the last answer was not Rate.
---@field open boolean
---@field open_until number
---@field cause string
---@field successes number
---@field probe string The id of the latest probe.
---@field probe_until number
---@field changed number A result counts only if it was admitted after this.

---@param changed number
---@return Health
local function closed(changed)
  return {
    window = '', streak = 0, degraded = false, only_rate_since = 0, open = false, open_until = 0,
    cause = '', successes = 0, probe = '', probe_until = 0, changed = changed,
  }
end

local health = load_state(HEALTH, closed(0))

local function save()
  local lasts = math.max(health.open_until - NOW, 0) + memory
  save_state(HEALTH, health, lasts)
  if health.open then
    -- The limiter's script hands this set on, which spares closed routes a call of their own.
    redis.call('SADD', OPEN_ROUTES, country)
    if redis.call('PTTL', OPEN_ROUTES) < lasts * 1000 then
      redis.call('PEXPIRE', OPEN_ROUTES, millis(lasts))
    end
  end
end

---@param ... string|number
---@return string[]
local function answer(...)
  local state = health.open and 'open' or health.degraded and 'degraded' or 'healthy'
  return reply(state, health.open_until - NOW, health.cause, ...)
end

if operation == 'admit' then
  if not health.open then
    redis.call('SREM', OPEN_ROUTES, country)
    return answer('go', NOW)
  elseif NOW < health.open_until then
    return answer('shut')
  elseif NOW < health.probe_until and is_held(PROBE, health.probe) then
    return answer('busy')
  end
  redis.call('DEL', PROBE)
  grant(PROBE, id)
  health.probe, health.probe_until = id, NOW + number(6)
  save()
  return answer('probe', NOW)
end

local admitted, cause, blocked, size = number(6), ARGV[7], ARGV[8], number(9)

---@param why string
local function trip(why)
  health.open, health.open_until, health.cause = true, NOW + cooldown, why
  health.successes, health.probe, health.changed = 0, '', NOW
end

---The failures in the window, each as the session that was blocked, a space and the cause.
---@return string[]
local function failures()
  local _, count = string.gsub(health.window, '1', '')
  return count > 0 and redis.call('LRANGE', FAILURES, 0, count - 1) or {}
end

---@return string
local function commonest()
  ---@type table<string, number>
  local times = {}
  local best = ''
  for _, failure in ipairs(failures()) do
    local text = string.match(failure, ' (.*)')
    times[text] = (times[text] or 0) + 1
    best = times[text] > (times[best] or 0) and text or best
  end
  return best
end

---@param failed boolean
local function count(failed)
  if failed then
    for _, failure in ipairs(blocked ~= '' and failures() or {}) do
      if string.match(failure, '^%S*') == blocked then
        return
      end
    end
    redis.call('LPUSH', FAILURES, blocked .. ' ' .. cause)
    redis.call('LTRIM', FAILURES, 0, size - 1)
    redis.call('PEXPIRE', FAILURES, millis(memory))
  end
  health.window = string.sub(health.window .. (failed and '1' or '0'), -size)
  health.streak = failed and health.streak + 1 or 0

  local results = #health.window
  local _, successes = string.gsub(health.window, '0', '')
  local share = successes / results
  health.degraded = results >= math.min(number(11), size) and share < number(10)
  if health.streak >= number(14)
    or (results >= math.min(number(13), size) and share < number(12))
    or (health.degraded and ARGV[15] == 'true')
  then
    trip(commonest())
  end
end

if id ~= '' then
  redis.call('ZREM', PROBE, id)
end
if admitted < health.changed or health.probe ~= id or health.open ~= (id ~= '') then
  return answer()
end

if operation == 'rate' then
  health.only_rate_since = health.only_rate_since > 0 and health.only_rate_since or NOW
  if NOW - health.only_rate_since >= number(16) then
    trip(cause)
  end
else
  health.only_rate_since = 0
  if not health.open and operation ~= 'answer' then
    count(operation == 'failure')
  elseif operation == 'failure' then
    trip(health.cause)
  elseif operation == 'success' then
    health.successes = health.successes + 1
    if health.successes >= number(17) then
      health = closed(NOW)
      redis.call('SREM', OPEN_ROUTES, country)
    end
  end
end
save()
return answer()
