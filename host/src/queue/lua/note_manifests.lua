-- Records which executors have a manifest, and forgets those whose plugin was removed whole.
-- request: present, removed

local call = require('call')
local keys = require('keys')
local store = require('store')

local MANIFESTS = keys.fixed('manifests')

return call.run(function(request)
  for _, executor in ipairs(request.removed) do
    store.write('SREM', MANIFESTS, executor)
  end
  for _, executor in ipairs(request.present) do
    store.write('SADD', MANIFESTS, executor)
  end
  return true
end)
