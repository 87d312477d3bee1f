-- One bounded step from format 1 to format 2. Each step leaves a queue from which the next can go on.
--
-- Specs, statuses, failures and claims stay as they are, since this release reads both forms. What moves is the set of
-- paused executors, into holds, and the one history, into a history for each executor.
-- request: ignores_lapsed, once the caller has seen Redis answer for a while without hearing from the older daemons
-- answer:  'done'; 'more'; 'blocked' while a daemon of the older release is alive; or 'lapsed' if one has gone quiet
--          without saying that it stopped

local call = require('call')
local counts = require('counts')
local due = require('due')
local envelope = require('input').envelope
local history = require('history')
local holds = require('holds')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local record = require('record')
local store = require('store')

local DAEMONS, OLD_PAUSED, OLD_HISTORY = keys.fixed('daemons'), keys.fixed('paused'), keys.fixed('history')

local BATCH = envelope.batch_tasks

-- Each of these returns whether it found work.

local function move_pauses()
  local names = store.call('SPOP', OLD_PAUSED, store.decimal(BATCH))
  for _, name in ipairs(names) do
    holds.set(name == '' and holds.INTAKE or holds.scope_of(name), { reason = 'paused' })
  end
  return names[1]
end

local function move_history()
  local ids = store.call('ZRANGE', OLD_HISTORY, '0', store.decimal(BATCH - 1))
  local tasks = record.load_to_change(ids)
  if ids[1] and not keys.missing() then
    for _, task in pairs(tasks) do
      history.add(task.executor, { task.id }, task.status.finished or now, task.status.size or 0)
    end
    store.call('ZREM', OLD_HISTORY, unpack(ids))
  end
  return ids[1]
end

-- Format 1 left executors in `heads` after their tasks were deleted. `migrating` is the rank to go on from.
local function clean_heads()
  local rank = meta.get('migrating')
  local executors = store.call('ZRANGE', due.heads, store.decimal(rank), store.decimal(rank + BATCH - 1))
  for _, executor in ipairs(executors) do
    if counts.get(executor, 'scheduled') == 0 then
      store.write('ZREM', due.heads, executor)
    else
      rank = rank + 1
    end
  end
  meta.set('migrating', rank)
  return executors[1]
end

return call.run(function(request)
  if (meta.get('format') or envelope.format) < envelope.format then
    -- Such a daemon would exit at the new format, and leave its running tasks unsettled.
    if store.call('ZCOUNT', DAEMONS, '(' .. store.decimal(now), '+inf') > 0 then
      return 'blocked'
    elseif store.call('EXISTS', DAEMONS) == 1 and not request.ignores_lapsed then
      return 'lapsed'
    end
    meta.set('format', envelope.format)
    meta.set('migrating', 0)
    meta.set('history_bytes', nil)
    return 'more'
  elseif meta.get('migrating') and (move_pauses() or move_history() or clean_heads()) then
    return 'more'
  end
  meta.set('migrating', nil)
  return 'done'
end)
