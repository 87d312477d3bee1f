-- Removes tasks that are not running, which frees their ids.

local by_id = require('by_id')
local finished_ids = require('finished_ids')
local tasks = require('tasks')

local doomed = {}

return by_id.run({
  change = function(task)
    if task.status.state ~= 'running' and not tasks.is_committing(task.status) then
      doomed[#doomed + 1] = task
      return 'changed'
    end
  end,
  change_dropped = function(id)
    finished_ids.forget(id)
    return 'changed'
  end,
  finish = function()
    tasks.erase(doomed)
  end,
})
