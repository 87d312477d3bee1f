-- Reads whole tasks, as many of the ids as fit in one reply.
-- request: ids
-- reply:   for each of the first ids {spec ('' if unknown), status, blob, result, failures}

local specs, statuses = values(key.tasks, request.ids), values(key.status, request.ids)
local records, bytes = {}, 0
for i, id in ipairs(request.ids) do
  local record = { specs[i] or '', statuses[i] or '', '', '', '' }
  if specs[i] and (statuses[i] or not is_plain(specs[i])) then
    for n, annex in ipairs({ key.blobs, key.results, key.failures }) do
      record[n + 2] = call('HGET', annex, id) or ''
      bytes = bytes + #record[n + 2]
    end
  end
  records[i], bytes = record, bytes + #record[1] + #record[2]
  if bytes >= envelope.batch_bytes then
    break
  end
end
return reply(records)
