-- The frame of a command on tasks by id.
-- request: ids; and for a bulk change `states` and `finished`, what each task must still have
-- reply:   for each id {its state before ('' if unknown), whether it was changed, its due time}

-- `change` returns whether it changed the task.
local function change_each(change)
  local tasks = load_to_change(request.ids)
  if ask_for_keys() then
    return ask_for_keys()
  end
  local answers = {}
  for i = 1, #request.ids do
    local t = tasks[i]
    if t then
      local state = t.state
      local unchanged = not request.states or (state == request.states[i] and t.finished == request.finished[i])
      answers[i] = { state, unchanged and change(t), due_of(t) }
    else
      answers[i] = { '', false, 0 }
    end
  end
  return reply(answers)
end
