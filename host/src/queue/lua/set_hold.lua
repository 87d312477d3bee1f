-- Puts a hold on a scope, or lifts it.
-- request: scope; hold, left out to lift it
-- answer:  {whether that changed anything, the version of the holds}

local call = require('call')
local holds = require('holds')

return call.run(function(request)
  local is_change = holds.is_held(request.scope) ~= (request.hold ~= nil)
  if is_change then
    holds.set(request.scope, request.hold)
  end
  return { is_change, holds.version() }
end)
