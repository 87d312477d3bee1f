-- Schedules new tasks.
-- request: ids; times, each a due time or, if negative, minus one minus a delay; chosen, the indexes of the ids
--          that the caller chose; replace, those that may replace; blobs, by index as text. The tasks' heads,
--          with any inline payload, are in ARGV from `heads` on.
-- reply:   {for each task its due time; {index, what else was done or the state of the task that has the id}}

local ids, chosen, replaces = request.ids, {}, {}
for n, i in ipairs(request.chosen) do
  chosen[n] = ids[i]
end
for _, i in ipairs(request.replace) do
  replaces[i] = true
end
-- An id that ondue has just made cannot be taken.
local taken = {}
for n, spec in ipairs(values(key.tasks, chosen)) do
  taken[chosen[n]] = spec and true
  if spec and replaces[request.chosen[n]] then
    needs(decode(chosen[n], spec).executor)
  end
end
if ask_for_keys() then
  return ask_for_keys()
end

local due_times, others = request.times, {}
local has_blobs = next(request.blobs)
for i, id in ipairs(ids) do
  local time, was_taken = due_times[i], taken[id]
  local old = was_taken and load(id)
  if old and not replaces[i] then
    due_times[i], others[#others + 1] = due_of(old), { i, old.state }
  else
    due_times[i] = time < 0 and after(-1 - time) or time
    local payload = has_blobs and ARGV[request.blobs[tostring(i)] or 0] or ''
    local done = put(id, ARGV[request.heads + i - 1], payload, due_times[i], old)
    if done then
      others[#others + 1] = { i, done }
    end
  end
  if was_taken == false then
    taken[id] = true
  end
end
return reply({ due_times, others })
