-- One bounded step of trimming the history: first what is too old, then from the executors that hold most. It trims
-- only executors whose keys the caller has declared.
-- request: is_short_of_memory, to trim whatever the limits are
-- answer:  {whether there may be more to do, the executors to declare for the next step}

local call = require('call')
local counts = require('counts')
local envelope = require('input').envelope
local failures = require('failures')
local finished_ids = require('finished_ids')
local history = require('history')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local record = require('record')
local status = require('status')
local store = require('store')

-- Twice what a settlement adds, so that trimming catches up under load. Freeing is far cheaper than copying, so a call
-- may also free more bytes than it may move.
local tasks_left, bytes_left = 2 * envelope.batch_tasks, 16 * envelope.batch_bytes
-- Each executor in a step costs about as much as 20 tasks.
local MOST_EXECUTORS = 32

-- Drops an executor's oldest tasks: `most_tasks` of them, or fewer once they have freed `most_bytes`.
local function drop(executor, most_tasks, most_bytes)
  local key, life = history.key(executor), history.is_kept(executor) and meta.get('remember_ms') or 0
  local ids = most_tasks > 0 and store.call('ZRANGE', key, '0', store.decimal(most_tasks - 1)) or {}
  local known, count, freed, dropped, remembered_ids, remembered = {}, 0, 0, {}, {}, {}
  for i, stored in ipairs(store.values(status.key, ids)) do
    if freed >= most_bytes then
      break
    end
    local fields = known[stored] or status.decode(stored)
    known[stored], count, freed = fields, i, freed + (fields.size or 0)
    -- Only a damaged record leaves an id here that now belongs to a task in another state.
    if fields.state == 'done' or fields.state == 'cancelled' then
      dropped[#dropped + 1] = ids[i]
      if fields.state == 'cancelled' then
        counts.add(executor, 'cancelled', -1)
      end
      if fields.failure_bytes > 0 then
        failures.refund(executor, fields.failure_bytes)
      end
      if not fields.made_id and (fields.finished or 0) + life > now then
        remembered_ids[#remembered_ids + 1], remembered[#remembered + 1] = ids[i], fields
      end
    end
  end
  if count > 0 then
    store.call('ZREMRANGEBYRANK', key, '0', store.decimal(count - 1))
  end
  if dropped[1] then
    record.erase(dropped)
    finished_ids.remember(remembered_ids, remembered)
  end

  local summary = history.summary(executor)
  history.set_oldest(executor, store.first_score(key))
  -- An empty history is set to zero, in case a damaged status has hidden a size.
  history.resize(executor, summary.oldest and -count or -summary.tasks, summary.oldest and -freed or -summary.bytes)
  history.save()
  tasks_left, bytes_left = tasks_left - count, bytes_left - freed
end

-- The largest in a ranking, and how much to take from it: down to the next largest, or else a quarter of what it has,
-- so that executors of one size are not trimmed a single task at a time.
local function largest(ranking, excess)
  local top = store.call('ZREVRANGE', ranking, '0', '1', 'WITHSCORES')
  local own, second = tonumber(top[2]) or 0, tonumber(top[4]) or 0
  return top[1], math.min(excess, math.max(own - second, math.ceil(own / 4), 1))
end

-- Returns the executor to trim next, the tasks and the bytes to take from it, and the ranking that chose it.
local function choose(is_short_of_memory)
  local aged = store.up_to(history.ages, now, 1)[1]
  if aged then
    local before = store.decimal(now - history.keep_ms(aged))
    local count = keys.has_executor(aged) and store.call('ZCOUNT', history.key(aged), '-inf', before) or 0
    return aged, count, math.huge, history.ages
  end
  local excess_tasks, excess_bytes = history.excess()
  if excess_tasks > 0 then
    local executor, count = largest(history.by_tasks, excess_tasks)
    return executor, count, math.huge, history.by_tasks
  end
  local executor, bytes = largest(history.by_bytes, is_short_of_memory and math.huge or excess_bytes)
  if executor and bytes > 0 then
    return executor, math.huge, bytes, history.by_bytes
  elseif is_short_of_memory then
    -- Only executors with a `keep_done` of their own are left.
    return store.call('ZRANGE', history.ages, '0', '0')[1], math.huge, math.huge, history.ages
  end
end

return call.run(function(request)
  for step = 0, MOST_EXECUTORS do
    local executor, tasks, bytes, ranking = choose(request.is_short_of_memory)
    if not executor then
      return { false, {} }
    elseif not keys.has_executor(executor) or math.min(tasks_left, bytes_left) <= 0 or step == MOST_EXECUTORS then
      local range = ranking == history.ages and 'ZRANGE' or 'ZREVRANGE'
      return { true, store.call(range, ranking, '0', store.decimal(MOST_EXECUTORS - 1)) }
    end
    drop(executor, math.min(tasks, tasks_left), math.min(bytes, bytes_left))
  end
end)
