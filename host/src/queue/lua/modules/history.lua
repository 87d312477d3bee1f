-- The history: each executor's done and cancelled tasks by when they finished, and how much each executor holds.
--
-- Executors share one limit on tasks and one on bytes, and two sorted sets rank them by each. An executor whose
-- manifest has `keep_done` is outside those limits, and keeps its tasks for that long.

local keys = require('keys')
local meta = require('meta')
local store = require('store')

local SUMMARIES, AGES = keys.fixed('histories'), keys.fixed('history-ages')
local BY_TASKS, BY_BYTES = keys.fixed('history-by-tasks'), keys.fixed('history-by-bytes')

local USUAL_KEEP_MS = 7 * 86400000

local history = { ages = AGES, by_tasks = BY_TASKS, by_bytes = BY_BYTES }

-- By executor: {tasks, bytes, oldest, keep_ms}, where `oldest` is no later than its oldest task's end.
local summaries = {}
-- The executors whose summary has changed, and those whose time in `history-ages` has too.
local changed, aged = {}, {}

function history.prefetch(executors)
  for i, stored in ipairs(store.values(SUMMARIES, executors)) do
    summaries[executors[i]] = summaries[executors[i]] or store.unpack(stored) or { tasks = 0, bytes = 0 }
  end
end

function history.summary(executor)
  if not summaries[executor] then
    history.prefetch({ executor })
  end
  return summaries[executor]
end

function history.key(executor)
  return keys.named('history:' .. executor)
end

function history.keep_ms(executor)
  return history.summary(executor).keep_ms or USUAL_KEEP_MS
end

-- False under `--keep-done 0`.
function history.is_kept(executor)
  return meta.get('keep_tasks') ~= 0 or history.summary(executor).keep_ms ~= nil
end

-- How far the shared history is over its limits, in tasks and in bytes.
function history.excess()
  return (meta.get('history_tasks') or 0) - (meta.get('keep_tasks') or math.huge),
    (meta.get('history_bytes') or 0) - (meta.get('keep_bytes') or math.huge)
end

local function add_to_totals(tasks, bytes)
  meta.add('history_tasks', tasks)
  meta.add('history_bytes', bytes)
end

-- Notes a change in what an executor holds.
function history.resize(executor, tasks, bytes)
  local summary = history.summary(executor)
  summary.tasks, summary.bytes, changed[executor] = summary.tasks + tasks, summary.bytes + bytes, true
  if not summary.keep_ms then
    add_to_totals(tasks, bytes)
  end
end

-- nil puts the executor back under the shared limits.
function history.set_keep_ms(executor, keep_ms)
  local summary = history.summary(executor)
  if summary.keep_ms ~= keep_ms then
    local sign = (summary.keep_ms and 1 or 0) - (keep_ms and 1 or 0)
    add_to_totals(sign * summary.tasks, sign * summary.bytes)
    summary.keep_ms, changed[executor], aged[executor] = keep_ms, true, true
  end
end

function history.set_oldest(executor, finished)
  history.summary(executor).oldest, changed[executor], aged[executor] = finished, true, true
end

-- `size` is that of each task.
function history.add(executor, ids, finished, size)
  store.score_all(history.key(executor), ids, finished)
  history.resize(executor, #ids, #ids * size)
  if finished < (history.summary(executor).oldest or math.huge) then
    history.set_oldest(executor, finished)
  end
end

function history.remove(task)
  if store.call('ZREM', history.key(task.executor), task.id) == 1 then
    history.resize(task.executor, -1, -(task.status.size or 0))
  end
end

local function rank(key, executor, score)
  if score then
    store.write('ZADD', key, store.decimal(score), executor)
  else
    store.write('ZREM', key, executor)
  end
end

-- Writes the summaries that have changed, and the rankings.
function history.save()
  for executor in pairs(changed) do
    local summary = summaries[executor]
    local has_tasks = summary.tasks > 0
    local is_shared = has_tasks and not summary.keep_ms
    summary.oldest, changed[executor] = has_tasks and summary.oldest or nil, nil
    rank(BY_TASKS, executor, is_shared and summary.tasks)
    rank(BY_BYTES, executor, is_shared and summary.bytes)
    if aged[executor] or not has_tasks then
      rank(AGES, executor, has_tasks and summary.oldest + history.keep_ms(executor))
    end
    if has_tasks or summary.keep_ms then
      store.write('HSET', SUMMARIES, executor, cmsgpack.pack(summary))
    else
      store.write('HDEL', SUMMARIES, executor)
    end
  end
end

store.before_flush(history.save)

return history
