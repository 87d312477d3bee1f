-- Schedules new tasks.
-- request: as modules/adding.lua takes it
-- answer:  {for each task its due time; {index, what else was done, or the state of the task that has the id}}

local adding = require('adding')
local call = require('call')
local keys = require('keys')

return call.run(function(request)
  local add, others = adding.prepare(request), {}
  if keys.missing() then
    return
  end
  for i = 1, #request.ids do
    local outcome = add(i)
    if outcome then
      others[#others + 1] = { i, outcome }
    end
  end
  return { request.times, others }
end)
