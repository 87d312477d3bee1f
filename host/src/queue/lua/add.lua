-- Schedules new tasks.
-- request: ids; tasks, each {head, payload, at or delay, replace}
-- reply:   {for each task what was done, or the state of the task that has its id; their due times}

local olds = load_all(request.ids)
for i, new in ipairs(request.tasks) do
  if olds[i] and new.replace then
    needs(olds[i].executor)
  end
end
if ask_for_keys() then
  return ask_for_keys()
end

local outcomes, due_times, seen = {}, {}, {}
for i, new in ipairs(request.tasks) do
  local id = request.ids[i]
  local old = seen[id] and load(id) or olds[i]
  seen[id] = true
  if old and not new.replace then
    outcomes[i], due_times[i] = old.state, due_of(old)
  else
    local t = draft(id, ARGV[new.head], ARGV[new.payload], due_time(new))
    outcomes[i], due_times[i] = put(t, old), t.first_due
  end
end
return reply({ outcomes, due_times })
