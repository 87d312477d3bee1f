-- Claims due tasks, after taking in any members that come with the call. A member is scheduled like any other task and
-- claimed like any other, but doing both in one call saves a round trip, and most of the work on the due set.
-- request: lease_ms and wants (see claiming.lua); intake (see intake.lua), if there are members
-- answer:  {for each want its claim, the time up to which members were taken or 0}

local call = require('call')
local claiming = require('claiming')
local envelope = require('input').envelope
local intake = require('intake')
local now = require('clock').now

return call.run(function(request)
  -- If a first copy of this call ran, a producer may have added the same members again since. They must be read anew.
  local takes_members = request.intake and not envelope.closed
  if takes_members then
    intake.take(request.intake)
  end
  return { claiming.claim_all(request.wants, request.lease_ms), takes_members and now or 0 }
end)
