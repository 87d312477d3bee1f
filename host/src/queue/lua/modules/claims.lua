-- Claims: the tasks that one daemon took for one executor in one call. They share a token, and a lease on it.
--
-- The record is {executor, ids}, with `marks_starts` if its daemon marks each task in Redis before it starts it.

local keys = require('keys')
local now = require('clock').now
local store = require('store')

local CLAIMS, LEASES, SETTLED = keys.fixed('claims'), keys.fixed('leases'), keys.fixed('claims-settled')

local claims = { leases = LEASES }

local function decode(stored)
  local claim = store.unpack(stored)
  -- Format 1 stored {executor, at most once, ids}, and any task of an at-most-once claim may have started.
  if claim and claim[1] then
    claim = { executor = claim[1], all_unrepeatable = claim[2], ids = claim[3] }
  end
  return claim and type(claim.ids) == 'table' and claim or nil
end

-- The result has a hole for each token that is not in use.
function claims.load_all(tokens)
  local found = {}
  for i, stored in ipairs(store.values(CLAIMS, tokens)) do
    found[i] = decode(stored)
  end
  return found
end

function claims.renew(token, lease_ms)
  store.write('ZADD', LEASES, store.decimal(now + lease_ms), token)
end

function claims.open(token, claim, lease_ms)
  store.write('HSET', CLAIMS, token, cmsgpack.pack(claim))
  claims.renew(token, lease_ms)
end

function claims.close(token)
  store.write('ZREM', LEASES, token)
  store.write('HDEL', CLAIMS, token)
  store.write('HDEL', SETTLED, token)
end

-- Closes a claim once all of its tasks are settled. The count is kept here and not by the daemon, since a failover can
-- undo a settlement that the daemon has seen recorded. The claim then stays, and its tasks come back when it is reaped.
function claims.note_settled(token, count, claimed)
  if count == claimed or (count > 0 and store.call('HINCRBY', SETTLED, token, store.decimal(count)) >= claimed) then
    claims.close(token)
  end
end

return claims
