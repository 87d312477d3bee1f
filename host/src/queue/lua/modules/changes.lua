-- Cancelling and moving, for a command by id and for a row of the outbox alike.

local clock = require('clock')
local finished_ids = require('finished_ids')
local keys = require('keys')
local record = require('record')
local store = require('store')
local tasks = require('tasks')
local waiting = require('waiting')

local REASONS = { scheduled = 'cancelled', running = 'cancelled while it ran' }

local changes = {}

-- Returns 'changed' unless it is too late.
function changes.cancel(task)
  local reason = REASONS[task.status.state]
  if reason then
    tasks.cancel(task, reason)
    return not tasks.is_committing(task.status) and 'changed'
  end
end

-- `when` has `at` or `delay`. Returns 'changed' unless it is too late.
function changes.move(task, when)
  local fields = task.status
  if fields.state ~= 'scheduled' or tasks.is_committing(fields) then
    return
  end
  tasks.withdraw(task)
  fields.lane, fields.due = nil, nil
  -- Until a task has started, its first due time moves too, and with that its expiry.
  if fields.admitted or fields.lost > 0 then
    fields.due = clock.due_time(when)
  else
    record.set_first_due(task, clock.due_time(when))
  end
  record.save(task)
  waiting.enqueue(task)
  return 'changed'
end

-- Cancels, moves or deletes a member of the producers' set. Returns whether it was there, and its new due time or 0.
-- request: member (its index in ARGV); to move it, `at` or `delay`, and millis_from, the least score that counts as
--          milliseconds; to cancel it, id, header and due, with which it is kept as a cancelled task
function changes.member(request)
  local member, id = ARGV[request.member], request.id
  if not store.call('ZSCORE', keys.incoming, member) then
    return false, 0
  elseif request.at or request.delay then
    local due = clock.due_time(request)
    local score = due >= request.millis_from and store.decimal(due) or string.format('%.3f', due / 1000)
    store.write('ZADD', keys.incoming, score, member)
    return true, due
  end
  store.write('ZREM', keys.incoming, member)
  if id and not record.load(id) and not finished_ids.find({ id })[id] then
    tasks.reject(id, ARGV[request.header], member, request.due, 'cancelled', 'cancelled')
  end
  return true, 0
end

return changes
