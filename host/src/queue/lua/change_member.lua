-- Cancels, moves or deletes a member of the producers' set, if it is still there.
-- request: member (its index in ARGV); to move it, `at` or `delay`, and millis_from, the least score that counts as
--          milliseconds; to cancel it, id, header and due, with which it is kept as a cancelled task
-- answer:  {whether it was there, its new due time if it was moved}

local call = require('call')
local clock = require('clock')
local finished_ids = require('finished_ids')
local keys = require('keys')
local record = require('record')
local store = require('store')
local tasks = require('tasks')

return call.run(function(request)
  local member, id = ARGV[request.member], request.id
  if not store.call('ZSCORE', keys.incoming, member) then
    return { false, 0 }
  elseif request.at or request.delay then
    local due = clock.due_time(request)
    local score = due >= request.millis_from and store.decimal(due) or string.format('%.3f', due / 1000)
    store.write('ZADD', keys.incoming, score, member)
    return { true, due }
  end
  store.write('ZREM', keys.incoming, member)
  if id and not record.load(id) and not finished_ids.find({ id })[id] then
    tasks.reject(id, ARGV[request.header], member, request.due, 'cancelled', 'cancelled')
  end
  return { true, 0 }
end)
