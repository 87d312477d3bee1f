-- Records how attempts ended. Only the holder of a claim's token may, and only until its lease is reaped.
-- request: keep {tasks, bytes, ms}; claims, each with executor, token, last (nothing else of it is running) and
--          - done, the ids that are done and left no effect, with their groups ('' for none) and results (0 for
--            none), either of which is empty if no task has one;
--          - the other ids, and their endings {state, result, effects, delay, refund, ran, conflict, error, logs}
-- reply:   the endings that were not recorded, each {token, id, 'lost' or 'conflict' or 'refused', reason}

local rejections, settled = {}, 0

local function conclude(t, ending)
  t.ran = t.ran or ending.ran
  if ending.error then
    record_failure(t, ending.error, ending.logs)
  end
  if ending.refund then
    t.attempts = t.attempts - 1
  end
  if ending.conflict then
    t.conflicts = t.conflicts + 1
  end
  if ending.state == SCHEDULED then
    -- A task that is handed back keeps its place.
    wait_again(t, ending.delay and due_time(ending) or t.due, ending.conflict and CONFLICTS)
  elseif ending.state == DONE then
    t.error = ''
    finish(t, DONE, ending.result and ARGV[ending.result])
  else
    finish(t, ending.state)
  end
end

local function settle(claim, t, id, ending)
  if not t or t.token ~= claim.token then
    rejections[#rejections + 1] = { claim.token, id, 'lost', '' }
    return
  end
  t.executor = claim.executor
  local effects = not t.cancelling and ending.effects
  if effects then
    local kind, reason = check_effects(t, effects)
    if kind then
      rejections[#rejections + 1] = { claim.token, id, kind, reason }
      claim.last = false
      return
    end
  end
  local was_replaced = t.replaced
  end_attempt(t, function()
    conclude(t, ending)
  end)
  if effects then
    commit_effects(t, effects, was_replaced)
  end
  settled = settled + 1
end

-- A simple first attempt has a size in its status, which it shares with others of its claim, and so they share
-- the next too. Returns the ids and endings of the tasks that are not of that kind.
local function settle_simple(claim)
  local executor, groups, results = claim.executor, claim.groups, claim.results
  local known, statuses, history, n, other_ids, other_endings = {}, {}, {}, 0, {}, {}
  local finished, keeps_none = decimal(now), request.keep.tasks == 0
  expect_lines(executor, groups)
  for i, status in ipairs(values(key.status, claim.done)) do
    local id, result = claim.done[i], results[i] ~= 0 and results[i]
    local t = known[status]
    if not t then
      t = decode(id, '', status)
      t.is_simple = t.token == claim.token and t.size > 0 and not t.cancelling and not t.replaced
      t.held, t.has_blob, t.first_size, t.done = t.holds, t.annexed, t.size, {}
      t.state, t.finished, t.token, t.ran, t.holds = DONE, now, '', true, false
      known[status] = t
    end
    if t.is_simple and t.held then
      let_go(executor, groups[i])
    end
    if t.is_simple and keeps_none then
      statuses[#statuses + 1], n = id, n + 2
      if t.has_blob then
        write('HDEL', key.blobs, id)
      end
    elseif t.is_simple then
      -- Negative where there is a result.
      local size = t.first_size
      if result then
        write('HSET', key.results, id, ARGV[result])
        size = -(size + footprint(#ARGV[result]) - footprint(0))
      end
      if not t.done[size] then
        t.size, t.annexed = math.abs(size), size < 0 or t.has_blob
        t.done[size] = pack_status(t)
      end
      statuses[n + 1], statuses[n + 2], history[n + 1], history[n + 2], n = id, t.done[size], finished, id, n + 2
      history_growth = history_growth + (size < 0 and -size or size)
    else
      other_ids[#other_ids + 1], other_endings[#other_ids + 1] = id, { state = DONE, ran = true, result = result }
    end
  end
  if n > 0 and keeps_none then
    call('HDEL', key.tasks, unpack(statuses))
    call('HDEL', key.status, unpack(statuses))
  elseif n > 0 then
    call('HSET', key.status, unpack(statuses))
    call('ZADD', key.history, unpack(history))
  end
  count(executor, RUNNING, -n / 2)
  count(executor, DONE, n / 2)
  settled = settled + n / 2
  return other_ids, other_endings
end

local function settle_each(claim, ids, endings)
  local tasks = load_all(ids)
  for i, id in ipairs(ids) do
    settle(claim, touched[id] and load(id) or tasks[i], id, endings[i])
  end
end

if call('EXISTS', key.replacements) == 1 then
  for _, claim in ipairs(request.claims) do
    for _, ids in ipairs({ claim.done, claim.ids }) do
      for _, t in pairs(load_all(ids)) do
        needs_keys_to_end(t)
      end
    end
  end
  if ask_for_keys() then
    return ask_for_keys()
  end
end

for _, claim in ipairs(request.claims) do
  settle_each(claim, settle_simple(claim))
  settle_each(claim, claim.ids, claim.endings)
  if claim.last then
    end_claim(claim.token)
  end
end
if settled > 0 then
  -- Twice the inflow, so that a lowered limit is reached under load too.
  trim_history(request.keep, 2 * settled)
end
return reply(rejections)
