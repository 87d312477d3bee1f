-- Claims: the tasks that one daemon took for one executor in one call. They share a token, and a lease on it.
--
-- The record is {executor, ids}, with `marks_starts` if its daemon marks each task in Redis before it starts it.

local keys = require('keys')
local now = require('clock').now
local store = require('store')

local CLAIMS, LEASES = keys.fixed('claims'), keys.fixed('leases')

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
end

return claims
