-- The steps of a task's life that several scripts take: being created, ending an attempt, finishing, going away.

local EXPIRED = 'expired: it did not start in time'

-- `payload` is the rest of the spec, or else its blob. Returns the spec, and what its head says.
local function store(id, head, payload, due)
  local task_key, executor, expires, blob, group = read_head(head, 1)
  local spec = make_spec(due, head, blob > 0 and '' or payload)
  write('HSET', key.tasks, id, spec)
  if blob > 0 then
    write('HSET', key.blobs, id, payload)
  end
  return spec, task_key, executor, expires, group
end

local function finish(t, state, result)
  let_go_of_group(t)
  t.state, t.finished, t.token, t.lane = state, now, '', ''
  local annexes = t.blob + (t.annexed and call('HSTRLEN', key.failures, t.id) or 0)
  if result then
    write('HSET', key.results, t.id, result)
    annexes = annexes + #result
  end
  t.annexed, t.size = annexes > 0, footprint(#t.id + #t.spec + annexes)
  save(t)
  count(t.executor, state, 1)
  if state == DEAD then
    write('ZADD', key.dead, decimal(now), t.id)
  else
    write('ZADD', key.history, decimal(now), t.id)
    history_growth = history_growth + t.size
  end
end

local function give_up(t, state, reason)
  t.error = reason
  finish(t, state)
end

-- Takes a task that is not running out of its state. `done` counts every completion, so it never falls.
local function withdraw(t)
  if t.state == SCHEDULED then
    dequeue(t)
    let_go_of_group(t)
    return
  elseif t.state == DEAD then
    write('ZREM', key.dead, t.id)
  else
    write('ZREM', key.history, t.id)
    history_growth = history_growth - t.size
  end
  if t.state ~= DONE then
    count(t.executor, t.state, -1)
  end
end

local function erase(t)
  withdraw(t)
  write('HDEL', key.tasks, t.id)
  write('HDEL', key.status, t.id)
  if t.annexed or t.blob > 0 then
    erase_annexes(t.id)
  end
end

-- Schedules a new task in place of `old`, if there is one, and then returns 'replaced'; or 'deferred', as a
-- running attempt ends first.
local function put(id, head, payload, due, old)
  if old and old.state == RUNNING then
    write('HSET', key.replacements, id, cmsgpack.pack({ head, payload, due }))
    old.replaced = true
    save(old)
    return 'deferred'
  elseif old then
    erase(old)
  end
  local _, task_key, executor, expires, group = store(id, head, payload, due)
  start_waiting(executor, id, due, group ~= '' and group, task_key, expires > 0 and due + expires)
  return old and 'replaced'
end

local function replacement_of(t)
  if t.replaced then
    local head, payload, due = unpack(cmsgpack.unpack(call('HGET', key.replacements, t.id)))
    return { head = head, payload = payload, due = due, executor = select(2, read_head(head, 1)) }
  end
end

-- A running task is only marked, and keeps its group and its share of the limits until its guest has stopped.
local function cancel(t, reason)
  if t.state == RUNNING then
    write('HDEL', key.replacements, t.id)
    write('HSET', key.stops, t.id, t.token)
    t.cancelling, t.replaced, t.error = true, false, reason
    save(t)
  elseif t.state == SCHEDULED then
    dequeue(t)
    give_up(t, CANCELLED, reason)
  end
end

local function wait_again(t, due, lane)
  t.state, t.token, t.due = SCHEDULED, '', due
  t.lane = lane or (t.lost >= envelope.suspect_after and SUSPECTS or '')
  save(t)
  enqueue(t)
end

-- Ends a running attempt. `conclude` gives the task its next state, unless a cancel has decided that.
local function end_attempt(t, conclude)
  local replacement, cancelling = replacement_of(t), t.cancelling
  t.cancelling, t.replaced = false, false
  count(t.executor, RUNNING, -1)
  if t.lane ~= '' then
    let_go(t.executor, t.lane)
  end
  if cancelling then
    write('HDEL', key.stops, t.id)
    finish(t, CANCELLED)
  else
    conclude()
  end
  if replacement then
    write('HDEL', key.replacements, t.id)
    put(t.id, replacement.head, replacement.payload, replacement.due, t)
  end
end

local function needs_keys_to_end(t)
  needs(t.executor)
  if t.replaced then
    needs(replacement_of(t).executor)
  end
end

local function end_claim(token)
  write('ZREM', key.leases, token)
  write('HDEL', key.claims, token)
end
