-- Extends leases. A token is good until it is reaped, even past its time.
-- request: lease_ms, tokens
-- answer:  the tokens that have been reaped

local call = require('call')
local claims = require('claims')
local store = require('store')

return call.run(function(request)
  local lost = {}
  for i, score in ipairs(store.call('ZMSCORE', claims.leases, unpack(request.tokens))) do
    if score then
      claims.renew(request.tokens[i], request.lease_ms)
    else
      lost[#lost + 1] = request.tokens[i]
    end
  end
  return lost
end)
