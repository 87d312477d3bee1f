-- One bounded step of what time alone makes necessary: expiring tasks and state, and trimming the history.
-- request: keep {tasks, bytes, ms}
-- reply:   whether there may be more to do

local function overdue(k)
  return call('ZRANGEBYSCORE', k, '-inf', '(' .. decimal(now), 'LIMIT', '0', decimal(envelope.batch_tasks))
end

local ids = overdue(key.expiries)
local tasks = load_to_change(ids)
if ask_for_keys() then
  return ask_for_keys()
end
for i, id in ipairs(ids) do
  local t = tasks[i]
  if t and t.state == SCHEDULED then
    dequeue(t)
    give_up(t, DEAD, EXPIRED)
  else
    write('ZREM', key.expiries, id)
  end
end

local fields = overdue(key['state-expiries'])
for _, field in ipairs(fields) do
  write('HDEL', key.state, field)
  write('ZREM', key['state-expiries'], field)
end

-- A second is more than any rate's slack, so these times no longer limit anything.
local spent = math.min(call('ZCOUNT', key.rates, '-inf', decimal(now - 1000)), envelope.batch_tasks)
if spent > 0 then
  call('ZREMRANGEBYRANK', key.rates, '0', decimal(spent - 1))
end

local trimmed = trim_history(request.keep, envelope.batch_tasks)
return reply(trimmed > 0 or math.max(#ids, #fields, spent) == envelope.batch_tasks)
