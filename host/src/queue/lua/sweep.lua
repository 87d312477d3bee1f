-- One bounded step of what time alone makes necessary: expiring tasks, state, rates, receipts, waiters and ids.
-- request: max_memory, Redis's own limit or 0
-- answer:  whether there may be more to do

local call = require('call')
local envelope = require('input').envelope
local failures = require('failures')
local finished_ids = require('finished_ids')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local rates = require('rates')
local record = require('record')
local resends = require('resends')
local state = require('state')
local store = require('store')
local tasks = require('tasks')
local waiting = require('waiting')

return call.run(function(request)
  local most = envelope.batch_tasks
  local ids = store.up_to(waiting.expiries, now - 1, most)
  local expired = record.load_to_change(ids)
  if keys.missing() then
    return
  end
  for i, id in ipairs(ids) do
    if expired[i] and expired[i].status.state == 'scheduled' and waiting.expiry_of(expired[i]) then
      tasks.expire(expired[i])
    else
      store.write('ZREM', waiting.expiries, id)
    end
  end
  if meta.get('awaited') then
    require('waiters').sweep(4 * most)
  end
  failures.set_budget(request.max_memory)
  local more_ids, more_receipts = finished_ids.sweep(), resends.sweep()
  return math.max(#ids, state.sweep(most), rates.sweep(most)) == most or more_ids or more_receipts
end)
