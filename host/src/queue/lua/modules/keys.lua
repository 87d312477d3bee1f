-- The keys that the caller declared. KEYS has the producers' sorted set, then the script's fixed keys, then those of
-- this call. All but the first start with the queue's prefix.

local envelope = require('input').envelope

local keys = { incoming = KEYS[1] }

local declared = {}
for i = envelope.fixed_keys + 2, #KEYS do
  declared[string.sub(KEYS[i], #envelope.prefix + 1)] = KEYS[i]
end

-- A key that a script always has. The caller declares each name that the script's source gives to this as a literal.
function keys.fixed(name)
  return envelope.prefix .. name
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
