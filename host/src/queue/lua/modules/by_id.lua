-- The frame of a command on tasks by id.
-- request: ids; and for a bulk change `expected`, for each task the {key, state, finished} that it must still have
-- answer:  for each id {outcome, its state before, its due time}, where the outcome is 'changed', 'unchanged',
--          'unrunnable' or 'unknown'

local call = require('call')
local finished_ids = require('finished_ids')
local keys = require('keys')
local record = require('record')
local tasks = require('tasks')

local by_id = {}

local function is_as_expected(task, expected)
  return not expected
    or (task.status.state == expected.state and (task.status.finished or 0) == expected.finished
      and (not expected.key or task.key == ARGV[expected.key]))
end

-- `command` has `change`, which takes a task and returns the outcome. It may have `change_dropped`, for an id whose
-- task the history has dropped, and `finish`, which is called last.
function by_id.run(command)
  return call.run(function(request)
    local found = record.load_to_change(request.ids)
    if keys.missing() then
      return
    end
    local answers = {}
    for i, id in ipairs(request.ids) do
      local task = found[i]
      local dropped = not task and not request.expected and finished_ids.find({ id })[id]
      if task then
        local state = task.status.state
        local may_change = is_as_expected(task, request.expected and request.expected[i])
        local outcome = may_change and command.change(task, request)
        if not outcome and tasks.is_committing(task.status) then
          state = 'running'
        end
        answers[i] = { outcome or 'unchanged', state, record.due(task) }
      elseif dropped then
        local outcome = command.change_dropped and command.change_dropped(id) or 'unchanged'
        answers[i] = { outcome, dropped.state, dropped.finished }
      else
        answers[i] = { 'unknown', 'scheduled', 0 }
      end
    end
    if command.finish then
      command.finish()
    end
    return answers
  end)
end

return by_id
