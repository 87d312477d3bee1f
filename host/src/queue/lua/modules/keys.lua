-- The keys that the caller declared. KEYS[1] is the producers' sorted set, and the rest start with the queue's prefix.

local envelope = require('input').envelope

local keys = { incoming = KEYS[1] }

local declared = {}
for i = 2, #KEYS do
  declared[string.sub(KEYS[i], #envelope.prefix + 1)] = KEYS[i]
end

-- A key that a script always needs. The caller finds these by reading the source, so the name must be a literal.
function keys.fixed(name)
  return declared[name]
end

-- A key that the caller declared for this call, such as a stream or one of an executor's keys.
function keys.named(name)
  return declared[name]
end

function keys.of_executor(executor)
  return { declared['due:' .. executor], declared['groups:' .. executor], declared['history:' .. executor] }
end

function keys.has_executor(executor)
  return declared['due:' .. executor] ~= nil
end

-- Only a stored task tells which executor's keys a command by id will touch. A script calls `need` for each executor
-- before its first write, and returns at once if `missing` names any. The caller then sends it again with their keys.
local missing = {}

function keys.need(executor)
  if not keys.has_executor(executor) and not missing[executor] then
    missing[executor], missing[#missing + 1] = true, executor
  end
end

function keys.missing()
  return missing[1] and { unpack(missing) }
end

return keys
