-- Lists ids as awaited, so that their tasks' ends are announced.
-- request: ids; for_ms, how long they stay listed
-- answer:  {the time, those of the ids that no pending task has}

local call = require('call')
local now = require('clock').now
local record = require('record')
local status = require('status')
local store = require('store')
local waiters = require('waiters')

return call.run(function(request)
  local ids, ended = request.ids, {}
  for i, stored in ipairs(store.values(status.key, ids)) do
    local state = status.decode(stored).state
    local is_stored = stored or store.call('HEXISTS', record.specs, ids[i]) == 1
    if not is_stored or (state ~= 'scheduled' and state ~= 'running') then
      ended[#ended + 1] = ids[i]
    end
  end
  -- More than it adds, so that nothing piles up while no daemon sweeps.
  waiters.sweep(2 * #ids)
  waiters.add(ids, request.for_ms)
  return { now, ended }
end)
