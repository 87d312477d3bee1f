-- Records how attempts ended. Only the holder of a claim's token may, and only until its lease is reaped.
-- request: keep {tasks, bytes, ms}; claims, each {executor, token, last (nothing else of it is running),
--          done (ids that left no result or effect), ids, endings}, where an ending is
--          {state, result, effects, delay, refund, ran, conflict, error, logs}
-- reply:   the endings that were not recorded, each {token, id, 'lost' or 'conflict' or 'refused', reason}

local rejections, settled = {}, 0
local PLAINLY_DONE = { state = DONE, ran = true }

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
  end_attempt(t, function()
    conclude(t, ending)
  end)
  if effects then
    commit_effects(t, effects)
  end
  settled = settled + 1
end

-- A plain first attempt has a size in its status, which it shares with the rest of its claim, and so will
-- share the next. Returns the ids that are not of that kind.
local function settle_plain(claim)
  local after, sizes, statuses, history, others, n = {}, {}, {}, {}, {}, 0
  local finished = decimal(now)
  for i, status in ipairs(values(key.status, claim.done)) do
    local id = claim.done[i]
    if after[status] == nil then
      local t = decode(id, '', status)
      after[status] = false
      if t.token == claim.token and t.size > 0 and not t.cancelling and not t.replaced then
        t.state, t.finished, t.token, t.ran = DONE, now, '', true
        after[status], sizes[status] = pack_status(t), t.size
      end
    end
    if after[status] then
      statuses[n + 1], statuses[n + 2], history[n + 1], history[n + 2], n = id, after[status], finished, id, n + 2
      history_growth = history_growth + sizes[status]
    else
      others[#others + 1] = id
    end
  end
  if n > 0 then
    call('HSET', key.status, unpack(statuses))
    call('ZADD', key.history, unpack(history))
    count(claim.executor, RUNNING, -n / 2)
    count(claim.executor, DONE, n / 2)
    settled = settled + n / 2
  end
  return others
end

local function settle_each(claim, ids, endings)
  local tasks = load_all(ids)
  for i, id in ipairs(ids) do
    settle(claim, touched[id] and load(id) or tasks[i], id, endings[i] or PLAINLY_DONE)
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
  settle_each(claim, settle_plain(claim), {})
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
