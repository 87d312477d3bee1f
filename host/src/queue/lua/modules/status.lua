-- A task's status: what has happened to it, as a MessagePack map. docs/storage.md lists the fields.
--
-- A field that has its default is not stored, so a task that only waits for its first attempt has no status at all. A
-- field that this release does not know is read and written back with the others.

local keys = require('keys')
local store = require('store')

local STATUS = keys.fixed('status')

-- The default of any other field is nil.
local DEFAULTS = { state = 'scheduled', attempts = 0, lost = 0, conflicts = 0, failure_bytes = 0, failures_dropped = 0 }
local WITH_DEFAULTS = { __index = DEFAULTS }
local STATES = { scheduled = true, running = true, done = true, dead = true, cancelled = true }

-- Format 1 stored an array, with 0, '' or false for a field that was not set. Its 16th field is no longer needed.
local FORMAT_1_FIELDS = {
  'state', 'token', 'attempts', 'lost', 'conflicts', 'due', 'started', 'finished', 'digest', 'size', 'lane',
  'holds_group', 'admitted', 'cancelling', 'replaced', false, 'error',
}

local function from_format_1(values)
  local fields = {}
  for i, name in ipairs(FORMAT_1_FIELDS) do
    if name and values[i] ~= 0 and values[i] ~= '' then
      fields[name] = values[i] or nil
    end
  end
  return fields
end

local function is_sound(fields)
  for name, default in pairs(DEFAULTS) do
    if type(fields[name]) ~= type(default) then
      return false
    end
  end
  return STATES[fields.state]
end

local status = { key = STATUS }

-- A status that is absent or damaged reads as that of a new task.
function status.decode(bytes)
  local fields = store.unpack(bytes)
  fields = fields and setmetatable(fields[1] and from_format_1(fields) or fields, WITH_DEFAULTS)
  return fields and is_sound(fields) and fields or setmetatable({}, WITH_DEFAULTS)
end

-- Gives each of these tasks the same status, and returns its bytes.
function status.save(ids, fields)
  for name, value in pairs(fields) do
    if not value or value == DEFAULTS[name] then
      fields[name] = nil
    end
  end
  if not next(fields) then
    store.call('HDEL', STATUS, unpack(ids))
    return ''
  end
  local bytes = cmsgpack.pack(fields)
  store.set_all(STATUS, ids, bytes)
  return bytes
end

return status
