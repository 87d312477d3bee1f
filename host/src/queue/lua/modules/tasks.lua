-- The changes that producers and operators make to a task: scheduling, replacing, cancelling and erasing it.

local counts = require('counts')
local failures = require('failures')
local finish = require('finish')
local history = require('history')
local keys = require('keys')
local record = require('record')
local status = require('status')
local store = require('store')
local waiting = require('waiting')

local REPLACEMENTS, STOPS = record.replacements, keys.fixed('stops')

local tasks = { stops = STOPS }

-- Whether its SQL may have committed, so that nothing but its receipt may decide how it ends. While nobody has
-- claimed it to find out, it is scheduled.
function tasks.is_committing(fields)
  return fields.committing and fields.state ~= 'dead'
end

-- Takes a task that is not running out of its state.
function tasks.withdraw(task)
  local state = task.status.state
  if state == 'scheduled' then
    waiting.dequeue(task)
    waiting.release_group(task)
    return
  elseif state == 'dead' then
    store.write('ZREM', finish.dead, task.id)
  else
    history.remove(task)
  end
  if state ~= 'done' then
    counts.add(task.executor, state, -1)
  end
end

-- For many tasks at once, as each of the hashes then takes one command.
function tasks.erase(erased)
  local ids = {}
  for i, task in ipairs(erased) do
    tasks.withdraw(task)
    failures.refund(task.executor, task.status.failure_bytes)
    ids[i] = task.id
  end
  if ids[1] then
    record.erase(ids)
    finish.wake_waiters({ ids = ids })
  end
end

-- Schedules a new task. If it takes the place of an `old` one, this returns 'replaced', or 'deferred' where the old
-- one's attempt must end first.
function tasks.schedule(id, header, payload, due, old)
  if old and (old.status.state == 'running' or tasks.is_committing(old.status)) then
    store.write('HSET', REPLACEMENTS, id, cmsgpack.pack({ header, payload, due }))
    old.status.replaced = true
    record.save(old)
    return 'deferred'
  elseif old then
    tasks.erase({ old })
  end
  local _, key, executor, expires, group = record.create(id, header, payload, due)
  waiting.enter(executor, id, due, group, key, expires and due + expires)
  return old and 'replaced'
end

-- Stores a new task that will never run.
function tasks.reject(id, header, payload, due, state, reason)
  local task = record.decode(id, (record.create(id, header, payload, due)), status.decode())
  finish.give_up(finish.batch_of(task), state, reason)
end

local function read_replacement(stored)
  local header, payload, due = unpack(cmsgpack.unpack(stored))
  assert(type(payload) == 'string' and type(due) == 'number')
  return { header = header, payload = payload, due = due, executor = select(2, record.read_header(header, 1)) }
end

-- The task that waits for this id, if there is one and its record is sound.
function tasks.replacement_of(id)
  local is_sound, replacement = pcall(read_replacement, store.call('HGET', REPLACEMENTS, id))
  return is_sound and replacement or nil
end

-- A running task is only marked. It keeps its group and its share of the limits until its guest has stopped.
function tasks.cancel(task, reason)
  local fields = task.status
  if tasks.is_committing(fields) then
    -- It is too late for the task, but not for one that waits to replace it.
    store.write('HDEL', REPLACEMENTS, task.id)
    fields.replaced = nil
    record.save(task)
  elseif fields.state == 'running' then
    store.write('HDEL', REPLACEMENTS, task.id)
    store.write('HSET', STOPS, task.id, fields.token)
    finish.set_error(fields, reason)
    fields.cancelling, fields.replaced = true, nil
    record.save(task)
  elseif fields.state == 'scheduled' then
    waiting.dequeue(task)
    finish.give_up(finish.batch_of(task), 'cancelled', reason)
  end
end

function tasks.expire(task)
  waiting.dequeue(task)
  finish.give_up(finish.batch_of(task), 'dead', finish.EXPIRED)
end

return tasks
