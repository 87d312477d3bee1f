-- Scheduling new tasks. The request is in columns, as building a table for each task takes longer than storing it.
-- request: ids; times, each a due time, or for the indexes in `delayed` a delay; chosen, the indexes of the ids that
--          the caller chose; replace, those that may replace a task; blobs, by index as text. The tasks' headers, with
--          any inline payload, are in ARGV from `headers` on.

local clock = require('clock')
local finished_ids = require('finished_ids')
local keys = require('keys')
local record = require('record')
local store = require('store')
local tasks = require('tasks')

local adding = {}

-- Writes nothing, and may find that keys are missing. It returns a function that adds the task with an index. That one
-- leaves the due time in `request.times`, and returns what else it did, or the state of the task that has the id.
function adding.prepare(request)
  local ids, times, chosen, replaces = request.ids, request.times, {}, {}
  for n, i in ipairs(request.chosen) do
    chosen[n] = ids[i]
  end
  for _, i in ipairs(request.replace) do
    replaces[i] = true
  end
  for _, i in ipairs(request.delayed) do
    times[i] = clock.after(times[i])
  end
  -- By chosen id, whether a task has it. An id that ondue has just made cannot be taken.
  local is_stored = {}
  for n, spec in ipairs(store.values(record.specs, chosen)) do
    is_stored[chosen[n]] = spec and true
    if spec and replaces[request.chosen[n]] then
      keys.need(record.decode(chosen[n], spec).executor)
    end
  end
  local dropped, has_blobs = finished_ids.find(chosen), next(request.blobs)

  -- `may_be_stored` says that the caller has stored tasks of its own since `prepare`.
  return function(i, may_be_stored)
    local id = ids[i]
    local outcome
    local old = (is_stored[id] or may_be_stored) and record.load(id)
    if old and not replaces[i] then
      times[i], outcome = record.due(old), old.status.state
    elseif dropped[id] and not replaces[i] then
      times[i], outcome = dropped[id].finished, dropped[id].state
    else
      local payload = has_blobs and ARGV[request.blobs[tostring(i)] or 0] or ''
      outcome = tasks.schedule(id, ARGV[request.headers + i - 1], payload, times[i], old)
      if dropped[id] then
        finished_ids.forget(id)
        dropped[id], outcome = nil, 'replaced'
      end
      if is_stored[id] == false then
        is_stored[id] = true
      end
    end
    return outcome
  end
end

return adding
