-- The one way in which tasks become done, dead or cancelled.
--
-- It takes a batch: tasks of one executor that have the same status, and so can share the next one. A batch is
-- {executor, ids, status, bytes}, where `bytes` is about what each task's id, spec, blob and result hold. It also has
-- `groups` and `results`, in the order of the ids, where its tasks have those.

local call = require('call')
local counts = require('counts')
local envelope = require('input').envelope
local failures = require('failures')
local history = require('history')
local keys = require('keys')
local lines = require('lines')
local meta = require('meta')
local now = require('clock').now
local record = require('record')
local status = require('status')
local store = require('store')

local DEAD = keys.fixed('dead')

-- What Redis spends on a finished task's status and its entries in hashes and sorted sets, roughly.
local OVERHEAD_BYTES = 320

local finish = { dead = DEAD, EXPIRED = 'expired: it did not start in time' }

local function tell_the_daemon(batch, state, reason)
  if envelope.events == 'all' or (envelope.events and state ~= 'done') then
    table.insert(call.events.finished, { batch.executor, batch.ids, state, batch.status.attempts, reason or '' })
  end
end

function finish.wake_waiters(batch)
  if meta.get('awaited') then
    require('waiters').wake(batch.ids)
  end
end

-- Each is called with the batch, its state and the reason, in the same script as the change itself.
local CONSUMERS = { tell_the_daemon, finish.wake_waiters }

local function keep(batch, state)
  local executor, ids, fields = batch.executor, batch.ids, batch.status
  for i, result in pairs(state == 'done' and batch.results or {}) do
    store.write('HSET', record.results, ids[i], result)
  end
  fields.size = batch.bytes + fields.failure_bytes + OVERHEAD_BYTES
  status.save(ids, fields)
  if state == 'dead' then
    store.score_all(DEAD, ids, now)
  else
    history.add(executor, ids, now, fields.size)
  end
end

-- The tasks must be out of their last state. `reason` is for the event: the caller sets the status's error.
function finish.batch(batch, state, reason)
  local executor, ids, fields = batch.executor, batch.ids, batch.status
  for _, group in pairs(fields.holds_group and batch.groups or {}) do
    lines.release(executor, group)
  end
  fields.state, fields.finished, fields.lane, fields.holds_group = state, now, nil, nil

  local is_kept = state == 'dead' or history.is_kept(executor)
  if is_kept then
    keep(batch, state)
  else
    record.erase(ids)
    failures.refund(executor, #ids * fields.failure_bytes)
  end
  -- `done` counts every completion ever, and the others what is stored.
  if is_kept or state == 'done' then
    counts.add(executor, state, #ids)
  end
  for _, consume in ipairs(CONSUMERS) do
    consume(batch, state, reason)
  end
end

function finish.batch_of(task)
  local bytes = #task.id + #task.spec + task.blob_bytes
  return { executor = task.executor, ids = { task.id }, status = task.status, bytes = bytes, groups = { task.group } }
end

function finish.set_error(fields, error)
  fields.error, fields.error_in_failures = error, nil
end

-- Ends tasks for a reason that is not the failure of an attempt.
function finish.give_up(batch, state, reason)
  finish.set_error(batch.status, reason)
  finish.batch(batch, state, reason)
end

return finish
