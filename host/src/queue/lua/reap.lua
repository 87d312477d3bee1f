-- Takes back the tasks of claims whose lease has run out. A lost lease costs no attempt, but is counted.
-- request: before, the time by which a lease must have run out
-- answer:  {claims reaped, tasks taken back}

local attempts = require('attempts')
local call = require('call')
local claims = require('claims')
local envelope = require('input').envelope
local finish = require('finish')
local keys = require('keys')
local now = require('clock').now
local record = require('record')
local store = require('store')

-- A task that has lost this many leases is dead, as it is most likely what kills its daemons.
local MOST_LOST_LEASES = 5
-- A claim costs a few commands even when its tasks have all been settled.
local MOST_CLAIMS = 64
local LOST = 'lost lease: its daemon died or lost touch with Redis'

local function ending_of(claim, fields)
  local is_unrepeatable = fields.unrepeatable or claim.all_unrepeatable
  if claim.marks_starts and not is_unrepeatable then
    return { kind = 'postponed' }
  end
  -- The guest may have started at any time since the claim.
  local ending = { kind = 'dead', started = 0, is_lost = true }
  fields.lost = fields.lost + 1
  if fields.committing then
    -- Its next claim finds out whether it is done.
    ending.kind, ending.error = 'lost', LOST .. ' while its SQL was committing'
  elseif is_unrepeatable then
    ending.error = LOST .. ', and delivery is at-most-once'
  elseif fields.lost >= MOST_LOST_LEASES then
    ending.error = LOST .. ', ' .. fields.lost .. ' times'
  else
    ending.kind, ending.error = 'lost', LOST
  end
  return ending
end

return call.run(function(request)
  local tokens = store.up_to(claims.leases, math.min(request.before, now) - 1, MOST_CLAIMS)
  local stored, lapsed, looked_at = claims.load_all(tokens), {}, 0
  for i, token in ipairs(tokens) do
    local claim = stored[i] or { executor = '', ids = {} }
    if looked_at > 0 and looked_at + #claim.ids > envelope.batch_tasks then
      break
    end
    claim.token, lapsed[i], looked_at = token, claim, looked_at + #claim.ids
    keys.need(claim.executor)
  end
  attempts.need_keys_to_end(lapsed)
  if keys.missing() then
    return
  end

  local count = 0
  for _, claim in ipairs(lapsed) do
    for _, task in pairs(record.load_all(claim.ids)) do
      if task.status.token == claim.token then
        task.executor, count = claim.executor, count + 1
        attempts.end_with(finish.batch_of(task), ending_of(claim, task.status))
      end
    end
    claims.close(claim.token)
  end
  return { #lapsed, count }
end)
