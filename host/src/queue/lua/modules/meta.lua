-- The numbers that describe the whole queue: its format, its settings and its totals.

local keys = require('keys')
local store = require('store')

local META = keys.fixed('meta')

local meta = { key = META }

local values, changed = {}, {}
local stored = store.call('HGETALL', META)
for i = 1, #stored, 2 do
  values[stored[i]] = tonumber(stored[i + 1])
end

function meta.get(name)
  return values[name]
end

-- nil removes it.
function meta.set(name, value)
  if values[name] ~= value then
    values[name], changed[name] = value, true
  end
end

-- A total that is absent is zero.
function meta.add(name, by)
  local total = (values[name] or 0) + by
  meta.set(name, total > 0 and total or nil)
end

store.before_flush(function()
  for name in pairs(changed) do
    if values[name] then
      store.write('HSET', META, name, store.decimal(values[name]))
    else
      store.write('HDEL', META, name)
    end
  end
end)

return meta
