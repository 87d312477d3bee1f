-- Adds a recurring task's due occurrences and sets its next time, if no daemon has done so and it is unchanged.
-- request: name, definition, from (the next time that was read), next (left out if it never recurs), payload;
--          occurrences, each {id, header, at}
-- answer:  whether this call did it

local call = require('call')
local finished_ids = require('finished_ids')
local keys = require('keys')
local now = require('clock').now
local record = require('record')
local store = require('store')
local tasks = require('tasks')

local CRONS, TIMES = keys.fixed('crons'), keys.fixed('cron-times')

return call.run(function(request)
  if request.from > now
    or tonumber(store.call('ZSCORE', TIMES, request.name)) ~= request.from
    or store.call('HGET', CRONS, request.name) ~= ARGV[request.definition]
  then
    return false
  end

  for _, occurrence in ipairs(request.occurrences) do
    local id = occurrence.id
    if store.call('HEXISTS', record.specs, id) == 0 and not finished_ids.find({ id })[id] then
      tasks.schedule(id, ARGV[occurrence.header], ARGV[request.payload], occurrence.at)
    end
  end
  if request.next then
    store.write('ZADD', TIMES, store.decimal(request.next), request.name)
  else
    store.write('ZREM', TIMES, request.name)
  end
  return true
end)
