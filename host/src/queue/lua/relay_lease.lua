-- Takes, renews or gives up the lease of the outbox's relay, and stores what its holder reports.
-- request: token; lease_ms, which is 0 to give it up; `take`, unless it must be held already; report, fields to store
-- answer:  {whether the caller holds it, the count of applied rows, the clocks' offset, the holder's database}

local call = require('call')
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local OUTBOX = keys.fixed('outbox')

return call.run(function(request)
  local token, ends, applied, offset, database =
    unpack(store.values(OUTBOX, { 'token', 'until', 'applied', 'offset', 'database' }))
  local is_held = token == request.token or (request.take and (tonumber(ends) or 0) <= now)
  if is_held then
    store.write('HSET', OUTBOX, 'token', request.lease_ms > 0 and request.token or '')
    store.write('HSET', OUTBOX, 'until', store.decimal(now + request.lease_ms))
    for field, value in pairs(request.report) do
      store.write('HSET', OUTBOX, field, value)
    end
    if request.report.backlog or not ends then
      store.write('HSET', OUTBOX, 'measured', store.decimal(now))
    end
  end
  return { is_held, tonumber(applied) or 0, offset or '', database or '' }
end)
