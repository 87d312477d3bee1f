-- Reads all of a queue's counts at one instant. A transaction would do, but Redis refuses one at `maxmemory`.
-- request: implausible_from, the lowest score that can only be micro- or nanoseconds
-- answer:  {the time, {state:executor, count, ...}, incoming members, those with such a score}

local call = require('call')
local keys = require('keys')
local now = require('clock').now
local store = require('store')

return call.run(function(request)
  return {
    now,
    store.call('HGETALL', keys.fixed('counts')),
    store.call('ZCARD', keys.incoming),
    store.call('ZCOUNT', keys.incoming, store.decimal(request.implausible_from), '+inf'),
  }
end)
