-- Raises a session's generation to at least the caller's, and marks the session as used. Replies
-- with the generation and the seconds until its exit expires, and with the first place that the
-- name was used in.

local at_least, ttl = number('at_least'), number('ttl')

---@class Session
---@field generation number
---@field place string
---@field lapses number When the exit expires.
---@field forgotten number When the key expires.
local session = load_state(KEYS[1], { generation = 0, place = '', lapses = 0, forgotten = 0 })

if session.place == '' then
  session.place = ARGS.place
end
if at_least > session.generation then
  session.generation, session.lapses = at_least, 0
end
if NOW >= session.lapses then
  session.lapses = NOW + ttl
end
session.forgotten = math.max(session.forgotten, NOW + ttl)
save_state(KEYS[1], session, session.forgotten - NOW)
reply('generation', session.generation)
reply('place', session.place)
reply('expires_in', session.lapses - NOW)
return REPLY
