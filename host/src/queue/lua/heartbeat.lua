-- Says that a daemon lives, or that it has gone, and works out how much history the live daemons want kept.
-- request: daemon; live_ms, or 0 if it has gone; presence, its short news; may_forget, whether to drop daemons that
--          have gone quiet; report and retention, left out while they are unchanged. A retention is
--          {keep_tasks, keep_bytes, remember_ms, executors}, with each served executor's `keep_done` in ms, or 0.
-- answer:  whether Redis has the report

local call = require('call')
local history = require('history')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local store = require('store')

local DAEMONS, REPORTS = keys.fixed('daemons'), keys.fixed('reports')
local PRESENCES, RETENTIONS = keys.fixed('presences'), keys.fixed('retentions')

-- Bounds the call. The next heartbeat forgets more.
local MOST_FORGOTTEN = 16

-- The largest of each setting wins. What no daemon speaks for stays as it is, so that neither a restart nor a plugin
-- that is still loading cuts the history.
local function merge_retentions()
  local largest, keep_ms, executors = {}, {}, {}
  for _, stored in ipairs(store.call('HVALS', RETENTIONS)) do
    local retention = store.unpack(stored) or { executors = {} }
    for _, name in ipairs({ 'keep_tasks', 'keep_bytes', 'remember_ms' }) do
      largest[name] = retention[name] and math.max(largest[name] or 0, retention[name]) or largest[name]
    end
    for executor, ms in pairs(retention.executors) do
      executors[#executors + 1] = not keep_ms[executor] and executor or nil
      keep_ms[executor] = math.max(keep_ms[executor] or 0, ms)
    end
  end
  for name, value in pairs(largest) do
    meta.set(name, value)
  end
  for first = 1, #executors, 1000 do
    history.prefetch({ unpack(executors, first, math.min(first + 999, #executors)) })
  end
  for executor, ms in pairs(keep_ms) do
    history.set_keep_ms(executor, ms > 0 and ms or nil)
  end
end

return call.run(function(request)
  local daemon, gone = request.daemon, {}
  if request.live_ms == 0 then
    gone = { daemon }
  else
    -- A beat that is late itself may have been held up by an outage, which has kept the others quiet too.
    local is_on_time = (tonumber(store.call('ZSCORE', DAEMONS, daemon)) or 0) > now + request.live_ms / 2
    store.write('ZADD', DAEMONS, store.decimal(now + request.live_ms), daemon)
    store.write('HSET', PRESENCES, daemon, ARGV[request.presence])
    if request.report then
      store.write('HSET', REPORTS, daemon, ARGV[request.report])
      store.write('HSET', RETENTIONS, daemon, cmsgpack.pack(request.retention))
    end
    gone = request.may_forget and is_on_time and store.up_to(DAEMONS, now, MOST_FORGOTTEN) or gone
  end
  for _, other in ipairs(gone) do
    store.write('ZREM', DAEMONS, other)
    for _, key in ipairs({ REPORTS, PRESENCES, RETENTIONS }) do
      store.write('HDEL', key, other)
    end
  end
  if request.report or gone[1] then
    merge_retentions()
  end
  return store.call('HEXISTS', REPORTS, daemon) == 1
end)
