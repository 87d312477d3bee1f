-- Stores a recurring task, or removes it. Storing the same definition again keeps its next time.
-- request: name; and unless it is to be removed: definition, next, and read_ms, when `next` was worked out
-- answer:  whether the name was in use

local call = require('call')
local keys = require('keys')
local store = require('store')

local CRONS, TIMES, STAMPS = keys.fixed('crons'), keys.fixed('cron-times'), keys.fixed('cron-stamps')
local SKIPS = keys.fixed('cron-skips')

return call.run(function(request)
  local old = store.call('HGET', CRONS, request.name)
  if not request.definition then
    store.write('HDEL', CRONS, request.name)
    store.write('HDEL', SKIPS, request.name)
    store.write('ZREM', TIMES, request.name)
    store.write('ZREM', STAMPS, request.name)
  elseif old ~= ARGV[request.definition] then
    store.write('HSET', CRONS, request.name, ARGV[request.definition])
    store.write('ZADD', TIMES, store.decimal(request.next), request.name)
    store.write('ZADD', STAMPS, store.decimal(request.read_ms), request.name)
  end
  return old ~= false
end)
