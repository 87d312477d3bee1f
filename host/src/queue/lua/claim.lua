-- Claims due tasks for some executors, within their limits. Each executor's tasks share one token and lease.
-- request: lease_ms; wants, each {executor, token, most, digest, at_most_once, concurrency, rate,
--          group_concurrency, group_rate}, where a rate is {gap_ms, slack_ms}
-- reply:   for each want {ids, specs, details, next, held back}. All but plain first attempts have a detail,
--          {index, status, blob}. `next` is when to ask again, or -1.

local LANE_WIDTH = { [SUSPECTS] = 4, [CONFLICTS] = 1 }
-- A group that its rate holds is looked at again this soon, in case the manifest has changed.
local LONGEST_GROUP_WAIT_MS = 60000
local tasks_left, bytes_left = envelope.batch_tasks, envelope.batch_bytes

-- `rates` has the time from which the next start is allowed. A claim that comes late may catch up by the slack.
local function allowance(name, rate)
  local from = math.max(tonumber(call('ZSCORE', key.rates, name)) or 0, now - rate.slack_ms)
  -- Only an earlier, slower rate can have left a time this far off.
  if from > now + rate.gap_ms + 1 then
    from = now + rate.gap_ms
    write('ZADD', key.rates, string.format('%.4f', from), name)
  end
  return from > now and 0 or math.floor((now - from) / rate.gap_ms) + 1, from
end

local function spend(name, rate, from, starts)
  local next_start = from + starts * rate.gap_ms
  if starts > 0 then
    write('ZADD', key.rates, string.format('%.4f', next_start), name)
  end
  return math.ceil(next_start)
end

local function hand_over(got, id, spec, status, has_blob)
  local n = #got.ids + 1
  got.ids[n], got.specs[n] = id, spec
  bytes_left = bytes_left - #spec
  if status then
    local blob = has_blob and call('HGET', key.blobs, id) or ''
    got.details[#got.details + 1] = { n - 1, status, blob }
    bytes_left = bytes_left - #status - #blob
  end
end

local function mark_running(t, want)
  t.state, t.token, t.digest = RUNNING, want.token, ARGV[want.digest]
  t.attempts, t.started = t.attempts + 1, now
  return t
end

-- For a task that is already out of its line or `due` set. Returns whether it started.
local function start(t, want, got)
  t.executor = want.executor
  stop_waiting(t)
  if expiry_of(t) and expiry_of(t) < now then
    give_up(t, DEAD, EXPIRED)
    return false
  end
  t.holds, t.size = t.group ~= '', 0
  local status = pack_status(mark_running(t, want))
  write('HSET', key.status, t.id, status)
  hand_over(got, t.id, t.spec, status, t.blob > 0)
  return true
end

local function take_from_line(want, got, line, holders, most)
  local name, turns = line_name(want.executor, line), key['turns:' .. want.executor]
  local room = (LANE_WIDTH[line] or want.group_concurrency) - holders
  local rate, from, allowed = not LANE_WIDTH[line] and want.group_rate, now, room
  if rate then
    allowed, from = allowance(name, rate)
  end
  most = math.min(most, room, allowed)

  local started, next_due = 0, nil
  for i, place in ipairs(room > 0 and front_of_line(name, most < room and most + 1 or most) or {}) do
    local due, id = read_place(name, place)
    if i > most or due > now or bytes_left <= 0 then
      next_due = due
      break
    end
    got.places[#got.places + 1] = place
    local t = load(id)
    if t and start(t, want, got) then
      started = started + 1
    else
      next_due = now
    end
  end

  local not_before = rate and math.min(spend(name, rate, from, started), now + LONGEST_GROUP_WAIT_MS) or now
  if started > 0 then
    write('HSET', key.holders, name, decimal(holders + started))
  end
  if next_due and started < room then
    write('ZADD', turns, decimal(math.max(next_due, not_before, now)), line)
  else
    write('ZREM', turns, line)
  end
end

local function take_from_lines(want, got, lines, room)
  local names = {}
  for i, line in ipairs(lines) do
    names[i] = line_name(want.executor, line)
  end
  local holders = values(key.holders, names)
  for i, line in ipairs(lines) do
    if #got.ids >= room or bytes_left <= 0 then
      break
    end
    local share = math.ceil((room - #got.ids) / (#lines - i + 1))
    take_from_line(want, got, line, tonumber(holders[i]) or 0, share)
  end
  if got.places[1] then
    call('ZREM', key.lines, unpack(got.places))
  end
end

-- A retry counts against its group's rate too. Returns when it may start, if not now.
local function group_rate_delay(t, want)
  if t.holds and want.group_rate then
    local name = line_name(want.executor, t.group)
    local allowed, from = allowance(name, want.group_rate)
    local next_start = spend(name, want.group_rate, from, math.min(allowed, 1))
    return allowed == 0 and math.min(next_start, now + LONGEST_GROUP_WAIT_MS)
  end
end

local function take_from_due(want, got, ids)
  local specs, statuses = values(key.tasks, ids), values(key.status, ids)
  local due, taken, postponed = key['due:' .. want.executor], 0, {}
  -- Plain tasks on their first attempt differ only in size, so they share a few statuses.
  local first_attempt, shared, writes, n = mark_running(blank(''), want), {}, {}, 0
  while ids[taken + 1] and bytes_left > 0 do
    taken = taken + 1
    local id, spec = ids[taken], specs[taken]
    if spec and not statuses[taken] and is_plain(spec) then
      local size = footprint(#id + #spec)
      if not shared[size] then
        first_attempt.size = size
        shared[size] = pack_status(first_attempt)
      end
      writes[n + 1], writes[n + 2], n = id, shared[size], n + 2
      hand_over(got, id, spec)
    elseif spec then
      local t = decode(id, spec, statuses[taken])
      local later = group_rate_delay(t, want)
      if later then
        postponed[id] = later
      else
        start(t, want, got)
      end
    else
      count(want.executor, SCHEDULED, -1)
    end
  end
  if n > 0 then
    call('HSET', key.status, unpack(writes))
    count(want.executor, SCHEDULED, -n / 2)
  end
  if taken > 0 then
    call('ZREMRANGEBYRANK', due, '0', decimal(taken - 1))
  end
  for id, time in pairs(postponed) do
    write('ZADD', due, decimal(time), id)
  end
end

local function take(want, got, room)
  local function ready(index, most)
    return call('ZRANGEBYSCORE', key[index .. want.executor], '-inf', decimal(now), 'LIMIT', '0', decimal(most))
  end
  local ids, lines = ready('due:', room), ready('turns:', room)
  -- When both have plenty, each gets half, and the clock gives out the odd one.
  take_from_lines(want, got, lines, math.max(room - #ids, math.floor((room + now % 2) / 2)))
  for i = #ids, room - #got.ids + 1, -1 do
    ids[i] = nil
  end
  take_from_due(want, got, ids)
end

local function publish_head(executor)
  local head = math.min(
    first_score(key['due:' .. executor]) or math.huge,
    first_score(key['turns:' .. executor]) or math.huge
  )
  wakes[executor] = nil
  if head == math.huge then
    write('ZREM', key.heads, executor)
    return -1
  end
  -- A backlog leaves the head alone, so that draining it does not wake every daemon at each claim.
  if head > now or (tonumber(call('ZSCORE', key.heads, executor)) or math.huge) > now then
    write('ZADD', key.heads, decimal(head), executor)
  end
  return head
end

local function claim(want, got)
  local executor, room = want.executor, math.min(want.most, tasks_left)
  if room <= 0 or bytes_left <= 0 then
    return now, false
  end
  local free = call('SISMEMBER', key.paused, executor) == 1 and 0 or math.huge
  if want.concurrency then
    free = math.min(free, want.concurrency - (tonumber(call('HGET', key.counts, RUNNING .. ':' .. executor)) or 0))
  end
  local allowed, from = math.huge, now
  if want.rate then
    allowed, from = allowance(executor, want.rate)
  end
  room = math.min(room, free, allowed)
  if room > 0 then
    take(want, got, room)
  end

  local claimed = #got.ids
  if claimed > 0 then
    tasks_left = tasks_left - claimed
    count(executor, RUNNING, claimed)
    write('HSET', key.claims, want.token, cmsgpack.pack({ executor, want.at_most_once, got.ids }))
    write('ZADD', key.leases, decimal(now + request.lease_ms), want.token)
  end
  local head = publish_head(executor)
  local not_before = want.rate and spend(executor, want.rate, from, claimed) or 0
  return head < 0 and head or math.max(head, not_before), claimed >= free
end

-- The reply to this token was lost: give the same tasks again.
local function repeat_claim(want, got, record)
  local ids = cmsgpack.unpack(record)[3]
  local tasks = load_all(ids)
  for i = 1, #ids do
    local t = tasks[i]
    if t and t.token == want.token then
      hand_over(got, t.id, t.spec, pack_status(t), t.blob > 0)
    end
  end
  tasks_left = tasks_left - #ids
  write('ZADD', key.leases, decimal(now + request.lease_ms), want.token)
  return now, false
end

local tokens, answers = {}, {}
for i, want in ipairs(request.wants) do
  tokens[i] = want.token
end
for i, record in ipairs(values(key.claims, tokens)) do
  local got = { ids = {}, specs = {}, details = {}, places = {} }
  local next_time, held_back = (record and repeat_claim or claim)(request.wants[i], got, record)
  answers[i] = { got.ids, got.specs, got.details, next_time, held_back }
end
return reply(answers)
