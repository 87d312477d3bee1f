-- Cancels scheduled and running tasks.

local by_id = require('by_id')
local tasks = require('tasks')

local REASONS = { scheduled = 'cancelled', running = 'cancelled while it ran' }

return by_id.run({
  change = function(task)
    local reason = REASONS[task.status.state]
    if reason then
      tasks.cancel(task, reason)
      return 'changed'
    end
  end,
})
