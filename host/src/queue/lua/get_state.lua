-- Reads a value of an executor's state for a running attempt.
-- request: executor, key; to reserve the key too, the task's id and token
-- answer:  {value, hash}, where the hash is '' if there is no value

local call = require('call')
local state = require('state')
local status = require('status')
local store = require('store')

return call.run(function(request)
  if request.token then
    local fields = status.decode(store.call('HGET', status.key, request.id))
    if fields.token == request.token then
      state.reserve(request.executor, request.key, request.id, fields)
      status.save({ request.id }, fields)
    end
  end
  local value, hash = state.read(request.executor, request.key)
  return { value or '', hash }
end)
