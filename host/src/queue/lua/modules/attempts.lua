-- The one way in which an attempt ends. It takes a batch, as finish.lua does.
--
-- An ending is {kind}, with `started` if the guest was entered at that time. The kinds:
--   done                    the task is done
--   retry, dead             the attempt failed with `error` and `logs`; a retry has a `delay`
--   lost                    its lease ran out, with `error`; the task keeps its place, and the attempt is not counted
--   postponed               it is not counted; the task waits for `delay`, or else keeps its place
--   cut                     the same, after an outage or a deadlock that `error` names
--   conflict                it is not counted; the task waits for its turn on the state key `key`
--   rejected, expired       the task ends without having started: in `state` with `error`, or as expired
--
-- It may say what became of the task's SQL: `committed` or `not_committed`, each {generation}. A task that is marked as
-- committing stays so until it is done, or is known not to have committed.

local clock = require('clock')
local counts = require('counts')
local failures = require('failures')
local finish = require('finish')
local keys = require('keys')
local lanes = require('lanes')
local lines = require('lines')
local record = require('record')
local state = require('state')
local status = require('status')
local store = require('store')
local tasks = require('tasks')
local waiting = require('waiting')

local now = clock.now

local attempts = {}

-- Call it before the first write, with claims that each have `ids`. A replacement may be another executor's.
function attempts.need_keys_to_end(claims)
  for _, claim in ipairs(store.call('EXISTS', record.replacements) == 1 and claims or {}) do
    for i, stored in ipairs(store.values(record.replacements, claim.ids)) do
      local replacement = stored and tasks.replacement_of(claim.ids[i])
      if replacement then
        keys.need(replacement.executor)
      end
    end
  end
end

-- Without a `due` time, a task goes back to its first one. If it has never started, it then takes its old place in its
-- group's line, and gives the group back.
local function wait_again(batch, due, lane)
  local fields = batch.status
  local gives_group_back = fields.holds_group and not due and not fields.admitted and fields.lost == 0
  -- The lane's next task may be waiting for a key that a committing one has reserved.
  fields.state, fields.due, fields.lane = 'scheduled', due, not fields.committing and lane or nil
  fields.holds_group = fields.holds_group and not gives_group_back
  status.save(batch.ids, fields)
  for i, spec in ipairs(store.values(record.specs, batch.ids)) do
    local task = record.decode(batch.ids[i], spec, fields)
    task.executor = batch.executor
    waiting.enqueue(task)
    if gives_group_back and task.group then
      lines.release(batch.executor, task.group)
    end
  end
end

-- A failure belongs to one task, so the batch has one.
local function note_failure(batch, ending)
  failures.record(batch.executor, batch.ids[1], batch.status, ending.error, ending.logs)
end

local conclude = {}

function conclude.done(batch)
  finish.set_error(batch.status, nil)
  finish.batch(batch, 'done')
end

function conclude.retry(batch, ending)
  note_failure(batch, ending)
  wait_again(batch, clock.after(ending.delay), lanes.usual(batch.status))
end

function conclude.dead(batch, ending)
  note_failure(batch, ending)
  finish.batch(batch, 'dead', ending.error)
end

function conclude.lost(batch, ending)
  note_failure(batch, ending)
  batch.status.attempts = batch.status.attempts - 1
  wait_again(batch, batch.status.due, lanes.usual(batch.status) or batch.status.lane)
end

function conclude.postponed(batch, ending)
  local fields = batch.status
  fields.attempts = fields.attempts - 1
  if ending.delay then
    wait_again(batch, clock.after(ending.delay), lanes.usual(fields))
  else
    wait_again(batch, fields.due, fields.lane)
  end
end

function conclude.cut(batch, ending)
  finish.set_error(batch.status, ending.error)
  conclude.postponed(batch, ending)
end

function conclude.conflict(batch, ending, competing_since)
  local fields = batch.status
  fields.attempts, fields.conflicts = fields.attempts - 1, fields.conflicts + 1
  wait_again(batch, competing_since, lanes.for_key(ending.key))
end

function conclude.rejected(batch, ending)
  batch.status.attempts = batch.status.attempts - 1
  finish.give_up(batch, ending.state, ending.error)
end

function conclude.expired(batch)
  conclude.rejected(batch, { state = 'dead', error = finish.EXPIRED })
end

local function start_replacement(id)
  local new = tasks.replacement_of(id)
  store.write('HDEL', record.replacements, id)
  if new then
    tasks.schedule(id, new.header, new.payload, new.due, record.load(id))
  end
end

local function note_sql(fields, ending)
  local known = ending.committed or ending.not_committed
  if known then
    fields.generation = known.generation > 0 and known.generation or nil
    fields.committing = ending.committed and ending.kind ~= 'done' or nil
  end
end

-- A cancel that came during the attempt overrules the ending, unless the task's SQL has committed.
function attempts.end_with(batch, ending)
  local executor, ids, fields, kind = batch.executor, batch.ids, batch.status, ending.kind
  note_sql(fields, ending)
  local lane, is_cancelling = fields.lane, fields.cancelling
  -- A committing task is not over, so its replacement waits on. It keeps its keys unless its effects were refused.
  local is_unresolved = fields.committing and kind ~= 'dead' and kind ~= 'rejected'
  local reserved = not (is_unresolved and kind ~= 'retry') and fields.reserved
  local is_replaced = not is_unresolved and fields.replaced
  local competing_since = kind == 'conflict' and state.competing_since(fields)
  if ending.started and fields.claimed then
    fields.cuts = kind == 'cut' and (fields.cuts or 0) + 1 or nil
    -- The daemon only estimates Redis's clock.
    fields.started, fields.digest = math.max(fields.claimed, math.min(ending.started, now)), fields.claim_digest
  end
  -- After a lost lease nobody knows whether the task's marker was checked, so it is checked again.
  fields.admitted = fields.admitted or (ending.started and not ending.is_lost and true)
  fields.token, fields.claimed, fields.claim_digest, fields.unrepeatable = nil, nil, nil, nil
  fields.reserved, fields.replaced = not reserved and fields.reserved or nil, is_unresolved and fields.replaced or nil
  fields.cancelling = nil
  counts.add(executor, 'running', -#ids)

  if is_cancelling then
    store.call('HDEL', tasks.stops, unpack(ids))
  end
  if is_cancelling and not ending.committed then
    fields.attempts = fields.attempts - (ending.started and 0 or 1)
    finish.batch(batch, 'cancelled', fields.error)
  else
    conclude[kind](batch, ending, competing_since)
  end

  if lane or reserved or is_replaced then
    for _, id in ipairs(ids) do
      -- Only now, so that a task which goes back into its lane keeps its place there.
      if lane then
        lines.release(executor, lane)
      end
      if reserved then
        state.release(executor, id, reserved)
      end
      if is_replaced then
        start_replacement(id)
      end
    end
  end
end

return attempts
