-- Reads whole tasks, as many of the ids as fit in one reply.
-- request: ids; with_dropped, to look for each unknown id among those that the history has dropped
-- answer:  for each of the first ids {spec, status, blob, result, failures}, each '' where there is none. For an id
--          that is only remembered, the spec is '' and the status has its state and when it finished.

local call = require('call')
local envelope = require('input').envelope
local finished_ids = require('finished_ids')
local record = require('record')
local status = require('status')
local store = require('store')

return call.run(function(request)
  local specs, statuses = store.values(record.specs, request.ids), store.values(status.key, request.ids)
  local records, bytes = {}, 0
  for i, id in ipairs(request.ids) do
    local parts = { specs[i] or '', statuses[i] or '', '', '', '' }
    if specs[i] and (statuses[i] or record.has_options(specs[i])) then
      for n, key in ipairs({ record.blobs, record.results, record.failures }) do
        parts[n + 2] = store.call('HGET', key, id) or ''
        bytes = bytes + #parts[n + 2]
      end
    elseif not specs[i] then
      local dropped = request.with_dropped and finished_ids.find({ id })[id]
      parts[2] = dropped and cmsgpack.pack(dropped) or ''
    end
    records[i], bytes = parts, bytes + #parts[1] + #parts[2]
    if bytes >= envelope.batch_bytes then
      break
    end
  end
  return records
end)
