-- Where a scheduled task waits: in a line if it needs a turn there, and otherwise in its executor's due set.
--
-- A grouped task needs its group's turn only for its first attempt. From then on it holds the group, so its retries
-- wait in the due set.

local counts = require('counts')
local due = require('due')
local keys = require('keys')
local lines = require('lines')
local record = require('record')
local store = require('store')

local EXPIRIES = keys.fixed('expiries')

local waiting = { expiries = EXPIRIES }

function waiting.line_of(task)
  return task.status.lane or (not task.status.holds_group and task.group or nil)
end

-- The last moment at which it may start, if there is one. A lost lease may hide a start, so it too ends the limit.
function waiting.expiry_of(task)
  return task.expires and not task.status.admitted and task.status.lost == 0 and task.first_due + task.expires or nil
end

-- Takes plain values, as a table for each task would slow a bulk add.
function waiting.enter(executor, id, time, line, key, expiry)
  if line then
    lines.join(executor, line, time, key, id)
  else
    due.add(executor, id, time)
  end
  if expiry then
    store.write('ZADD', EXPIRIES, store.decimal(expiry), id)
  end
  counts.add(executor, 'scheduled', 1)
end

function waiting.enqueue(task)
  waiting.enter(task.executor, task.id, record.due(task), waiting.line_of(task), task.key, waiting.expiry_of(task))
end

function waiting.forget_expiry(task)
  if task.expires then
    store.write('ZREM', EXPIRIES, task.id)
  end
end

function waiting.dequeue(task)
  local line = waiting.line_of(task)
  if line then
    lines.leave(task.executor, line, record.due(task), task.key, task.id)
  else
    due.remove(task.executor, task.id)
  end
  waiting.forget_expiry(task)
  counts.add(task.executor, 'scheduled', -1)
end

function waiting.release_group(task)
  if task.status.holds_group and task.group then
    lines.release(task.executor, task.group)
  end
  task.status.holds_group = nil
end

return waiting
