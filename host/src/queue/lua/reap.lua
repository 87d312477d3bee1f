-- Takes back the tasks of claims whose lease has run out. A lost lease costs no attempt, but is counted.
-- request: before, the time by which a lease must have run out; most_lost, the count at which a task is dead
-- reply:   {claims reaped, tasks taken back}

local claims, found, looked_at = {}, 0, 0
local before = '(' .. decimal(math.min(request.before, now))
for _, token in ipairs(call('ZRANGEBYSCORE', key.leases, '-inf', before, 'LIMIT', '0', '64')) do
  local record = call('HGET', key.claims, token)
  local executor, at_most_once, ids = unpack(record and cmsgpack.unpack(record) or { '', false, {} })
  if looked_at > 0 and looked_at + #ids > envelope.batch_tasks then
    break
  end
  looked_at = looked_at + #ids
  local claim = { token = token, at_most_once = at_most_once, tasks = {} }
  for _, t in pairs(load_all(ids)) do
    if t.token == token then
      t.executor = executor
      needs_keys_to_end(t)
      claim.tasks[#claim.tasks + 1], found = t, found + 1
    end
  end
  claims[#claims + 1] = claim
end
if ask_for_keys() then
  return ask_for_keys()
end

for _, claim in ipairs(claims) do
  for _, t in ipairs(claim.tasks) do
    end_attempt(t, function()
      t.lost = t.lost + 1
      local reason = 'lost lease: its daemon died or lost touch with Redis'
      if claim.at_most_once then
        record_failure(t, reason .. ', and delivery is at-most-once')
        finish(t, DEAD)
      elseif t.lost >= request.most_lost then
        record_failure(t, reason .. ', ' .. t.lost .. ' times')
        finish(t, DEAD)
      else
        record_failure(t, reason)
        t.attempts = t.attempts - 1
        wait_again(t, t.due)
      end
    end)
  end
  end_claim(claim.token)
end
return reply({ #claims, found })
