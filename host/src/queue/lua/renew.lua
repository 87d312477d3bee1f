-- Extends leases. A token is good until it is reaped, even past its time.
-- request: lease_ms, tokens
-- reply:   the tokens that have been reaped

local lost = {}
for i, score in ipairs(call('ZMSCORE', key.leases, unpack(request.tokens))) do
  if score then
    write('ZADD', key.leases, decimal(now + request.lease_ms), request.tokens[i])
  else
    lost[#lost + 1] = request.tokens[i]
  end
end
return reply(lost)
