-- Runs tasks again now, with every counter reset and their failures kept.

local by_id = require('by_id')
local finish = require('finish')
local now = require('clock').now
local record = require('record')
local store = require('store')
local tasks = require('tasks')
local waiting = require('waiting')

return by_id.run({
  change = function(task)
    local fields = task.status
    if fields.state == 'running' or (fields.state == 'scheduled' and fields.attempts == 0) then
      return
    elseif not record.is_runnable(task) then
      return 'unrunnable'
    elseif fields.state == 'scheduled' then
      waiting.dequeue(task)
    else
      tasks.withdraw(task)
      store.write('HDEL', record.results, task.id)
    end
    -- Its receipt would otherwise say that there is nothing left to do.
    fields.generation = fields.state == 'done' and (fields.generation or 0) + 1 or fields.generation
    fields.state, fields.due, fields.lane, fields.finished, fields.size = 'scheduled', now, nil, nil, nil
    fields.attempts, fields.lost, fields.conflicts = 0, 0, 0
    -- Neither `expires` nor the admission step stops a task that someone has asked for by hand.
    fields.admitted = true
    finish.set_error(fields, nil)
    record.save(task)
    waiting.enqueue(task)
    return 'changed'
  end,
})
