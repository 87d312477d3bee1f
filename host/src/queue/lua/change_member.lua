-- Cancels, moves or deletes a member of the producers' set, if it is still there.
-- request: as `changes.member` takes it
-- answer:  {whether it was there, its new due time if it was moved}

local call = require('call')
local changes = require('changes')

return call.run(function(request)
  return { changes.member(request) }
end)
