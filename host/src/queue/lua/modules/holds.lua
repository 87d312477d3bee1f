-- Holds: the records that keep tasks from starting, whatever the reason.
--
-- A hold is {reason, since_ms}, with `until_ms` if it ends by itself. It is stored under its scope, which is
-- `executor:<name>` or `intake`. Every change raises the version, which daemons watch.

local keys = require('keys')
local now = require('clock').now
local store = require('store')

local HOLDS, VERSION = keys.fixed('holds'), keys.fixed('holds-version')

local holds = { INTAKE = 'intake' }

function holds.scope_of(executor)
  return 'executor:' .. executor
end

function holds.is_held(scope)
  local hold = store.unpack(store.call('HGET', HOLDS, scope))
  return hold ~= nil and (hold.until_ms or math.huge) > now
end

function holds.version()
  return tonumber(store.call('GET', VERSION)) or 0
end

-- nil lifts the hold. The version is at least the time, so that a failover does not make an old one recur.
function holds.set(scope, hold)
  if hold then
    hold.since_ms = now
    store.write('HSET', HOLDS, scope, cmsgpack.pack(hold))
  else
    store.write('HDEL', HOLDS, scope)
  end
  store.call('SET', VERSION, store.decimal(math.max(holds.version() + 1, now)))
end

return holds
