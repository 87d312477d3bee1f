-- Gives scheduled tasks another due time.
-- request: at or delay

local by_id = require('by_id')
local clock = require('clock')
local record = require('record')
local tasks = require('tasks')
local waiting = require('waiting')

return by_id.run({
  change = function(task, request)
    local fields = task.status
    if fields.state ~= 'scheduled' then
      return
    end
    tasks.withdraw(task)
    fields.lane, fields.due = nil, nil
    -- Until a task has started, its first due time moves too, and with that its expiry.
    if fields.admitted or fields.lost > 0 then
      fields.due = clock.due_time(request)
    else
      record.set_first_due(task, clock.due_time(request))
    end
    record.save(task)
    waiting.enqueue(task)
    return 'changed'
  end,
})
