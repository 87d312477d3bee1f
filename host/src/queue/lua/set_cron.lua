-- Stores a recurring task, or removes it. Storing the same definition again keeps its next time.
-- request: name; definition and next, left out to remove
-- answer:  whether the name was in use

local call = require('call')
local keys = require('keys')
local store = require('store')

local CRONS, TIMES = keys.fixed('crons'), keys.fixed('cron-times')

return call.run(function(request)
  local old = store.call('HGET', CRONS, request.name)
  if not request.definition then
    store.write('HDEL', CRONS, request.name)
    store.write('ZREM', TIMES, request.name)
  elseif old ~= ARGV[request.definition] then
    store.write('HSET', CRONS, request.name, ARGV[request.definition])
    store.write('ZADD', TIMES, store.decimal(request.next), request.name)
  end
  return old ~= false
end)
