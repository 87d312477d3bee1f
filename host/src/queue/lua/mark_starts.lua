-- Marks at-most-once tasks whose guests are about to start. If its lease is lost, a marked task is dead, and any other
-- goes back to wait.
-- request: ids, and the token of each
-- answer:  for each task, whether it is marked and so may start

local call = require('call')
local status = require('status')
local store = require('store')

return call.run(function(request)
  local marked = {}
  for i, stored in ipairs(store.values(status.key, request.ids)) do
    local fields = status.decode(stored)
    marked[i] = fields.token == request.tokens[i] and not fields.cancelling
    if marked[i] then
      fields.unrepeatable = true
      status.save({ request.ids[i] }, fields)
    end
  end
  return marked
end)
