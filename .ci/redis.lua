---@meta
-- The types of what Redis gives a script.

---@type string[]
KEYS = {}
---@type string[]
ARGV = {}

redis = {}

---@param command string
---@param ... string|number
---@return any
function redis.call(command, ...) end

---@param command string
---@param ... string|number
---@return any
function redis.pcall(command, ...) end

cmsgpack = {}

---@param value any
---@return string
function cmsgpack.pack(value) end

---@param packed string
---@return any
function cmsgpack.unpack(packed) end
