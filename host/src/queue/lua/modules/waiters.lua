-- Tells those who wait for a task that it has ended. They list its id in `awaited`, and watch for it in `woken`.

local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local store = require('store')

local AWAITED, WOKEN = keys.fixed('awaited'), keys.fixed('woken')

-- A waiter that has not read `woken` for this long finds out when it next lists its id.
local WOKEN_FOR_MS = 10000

local waiters = {}

function waiters.add(ids, for_ms)
  store.score_all(AWAITED, ids, now + for_ms)
  meta.set('awaited', 1)
end

function waiters.wake(ids)
  for i, is_awaited in ipairs(store.call('ZMSCORE', AWAITED, unpack(ids))) do
    if is_awaited then
      store.write('ZADD', WOKEN, store.decimal(now), ids[i])
    end
  end
end

-- Forgets the waiters that have gone, and old news.
function waiters.sweep(most)
  for key, before in pairs({ [AWAITED] = now, [WOKEN] = now - WOKEN_FOR_MS }) do
    for _, id in ipairs(store.up_to(key, before, most)) do
      store.write('ZREM', key, id)
    end
  end
  if store.call('ZCARD', AWAITED) + store.call('ZCARD', WOKEN) == 0 then
    meta.set('awaited', nil)
  end
end

return waiters
