-- Claims due tasks for some executors, within their limits. Each executor's tasks share one token and lease.
-- request: lease_ms, wants
-- reply:   for each want {ids, specs, statuses, next, held back, taken}. All but simple first attempts have a status,
--          as {index, status}. `next` is when to ask again: 0 for at once, -1 if unknown. Held back, nothing
--          may start before then. `taken` also counts the tasks that expired or were put off. The caller reads the
--          blobs.

local LANE_WIDTH = { [SUSPECTS] = 4, [CONFLICTS] = 1 }
-- A group that its rate holds is looked at again this soon, in case the manifest has changed.
local LONGEST_GROUP_WAIT_MS = 60000
local MOST_ROUNDS = 32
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

local function hand_over(got, id, spec, status)
  local n = #got.ids + 1
  got.ids[n], got.specs[n] = id, spec
  got.statuses[#got.statuses + 1] = { n - 1, status }
end

-- Counts a start against its group's rate, or puts the task off.
local function group_rate_allows(want, group, id)
  local name = line_name(want.executor, group)
  local allowed, from = allowance(name, want.group_rate)
  local next_start = spend(name, want.group_rate, from, math.min(allowed, 1))
  if allowed == 0 then
    make_due(want.executor, id, math.min(next_start, now + LONGEST_GROUP_WAIT_MS))
  end
  return allowed > 0
end

-- Makes the front of a line one of its holders, or puts it back.
local function line_admits(want, got, name, id)
  local line, width = get_line(want.executor, name), LANE_WIDTH[name] or want.group_concurrency
  if line.holders >= width then
    -- The manifest has lowered the limit.
    stand_behind(want.executor, name, line, line.front)
    line.front, line.open = '', false
    return false
  elseif want.group_rate and not LANE_WIDTH[name] and not group_rate_allows(want, name, id) then
    return false
  end
  line.front, line.holders, line.open = '', line.holders + 1, line.holders + 1 < width
  if line.open and line.behind > 0 then
    advance(want.executor, name, line)
    got.has_more = true
  end
  return true
end

-- For any task but a simple one on its first attempt.
local function start(t, want, got)
  t.executor = want.executor
  local line = line_of(t)
  if expiry_of(t) and expiry_of(t) < now then
    if line then
      vacate_front(t.executor, line)
    end
    stop_waiting(t)
    return give_up(t, DEAD, EXPIRED)
  elseif line and not line_admits(want, got, line, t.id) then
    return
  elseif not line and t.holds and want.group_rate and not group_rate_allows(want, t.group, t.id) then
    return
  end
  stop_waiting(t)
  local status = mark_running(t, want, t.group ~= '', 0)
  write('HSET', key.status, t.id, status)
  hand_over(got, t.id, t.spec, status)
end

-- Cuts the ids to the bytes that are left. Returns by index the group ('' for none) of each simple task, and the sizes
-- of the blobs.
local function survey(executor, ids, specs, statuses)
  local simple, blobs, names = {}, {}, {}
  for i = 1, #ids do
    local spec = specs[i]
    if bytes_left <= 0 then
      ids[i] = nil
    elseif spec and is_plain(spec) then
      bytes_left, simple[i] = bytes_left - #spec, not statuses[i] and ''
    elseif spec then
      local sound, _, _, expires, blob, group = pcall(read_head, spec, DUE_BYTES + 1)
      if sound then
        bytes_left, simple[i] = bytes_left - #spec - blob, not statuses[i] and expires == 0 and group
        blobs[i], names[#names + 1] = blob > 0 and blob or nil, group ~= '' and group or nil
      end
    end
  end
  expect_lines(executor, names)
  return simple, blobs
end

local function take(want, got, most)
  local due = key['due:' .. want.executor]
  local ids = call('ZRANGEBYSCORE', due, '-inf', decimal(now), 'LIMIT', '0', decimal(most))
  local specs, statuses = values(key.tasks, ids), values(key.status, ids)
  local simple, blobs = survey(want.executor, ids, specs, statuses)
  if not ids[1] then
    return
  end
  call('ZREMRANGEBYRANK', due, '0', decimal(#ids - 1))
  got.taken = got.taken + #ids

  local writes, n, got_ids, got_specs = {}, 0, got.ids, got.specs
  for i, id in ipairs(ids) do
    local spec, group = specs[i], simple[i]
    if group == '' or (group and line_admits(want, got, group, id)) then
      writes[n + 1], writes[n + 2], n = id, first_status(want, id, spec, group ~= '', blobs[i] or 0), n + 2
      local at = #got_ids + 1
      got_ids[at], got_specs[at] = id, spec
    elseif not spec then
      count(want.executor, SCHEDULED, -1)
    elseif not group then
      start(decode(id, spec, statuses[i]), want, got)
    end
  end
  if n > 0 then
    call('HSET', key.status, unpack(writes))
    count(want.executor, SCHEDULED, -n / 2)
  end
end

local function publish_head(executor)
  local head = first_score(key['due:' .. executor])
  wakes[executor] = nil
  if not head then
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
  local executor = want.executor
  local free = is_paused(executor) and 0 or math.huge
  if want.concurrency then
    free = math.min(free, want.concurrency - (tonumber(call('HGET', key.counts, RUNNING .. ':' .. executor)) or 0))
  end
  local allowed, from = math.huge, now
  if want.rate then
    allowed, from = allowance(executor, want.rate)
  end
  -- A held executor is told so even when the batch is used up, or it would ask again at once.
  if (tasks_left <= 0 or bytes_left <= 0) and math.min(free, allowed) > 0 then
    return 0, false
  end
  local room = math.min(want.most, tasks_left, free, allowed)
  -- A line that lets several run shows them one at a time.
  for _ = 1, room > 0 and MOST_ROUNDS or 0 do
    got.has_more = false
    take(want, got, room - got.taken)
    if not got.has_more or got.taken >= room or bytes_left <= 0 then
      break
    end
  end

  local claimed = #got.ids
  tasks_left = tasks_left - got.taken
  open_claim(want, got.ids)
  local head = publish_head(executor)
  local not_before = want.rate and spend(executor, want.rate, from, claimed) or 0
  if head < 0 or claimed >= free then
    return -1, claimed >= free
  end
  local next_time = math.max(head, not_before)
  return next_time > now and next_time or 0, not_before > math.max(head, now)
end

-- The reply to this token was lost: give the same tasks again.
local function repeat_claim(want, got, record)
  local ids = cmsgpack.unpack(record)[3]
  local tasks = load_all(ids)
  for i = 1, #ids do
    local t = tasks[i]
    if t and t.token == want.token then
      hand_over(got, t.id, t.spec, pack_status(t))
      bytes_left = bytes_left - #t.spec - t.blob
    end
  end
  tasks_left = tasks_left - #ids
  write('ZADD', key.leases, decimal(now + request.lease_ms), want.token)
  return 0, false
end

local answers = {}
for i, record in ipairs(earlier_claims(request.wants)) do
  local got = { ids = {}, specs = {}, statuses = {}, taken = 0 }
  local next_time, held_back = (record and repeat_claim or claim)(request.wants[i], got, record)
  answers[i] = { got.ids, got.specs, got.statuses, next_time, held_back, got.taken }
end
return reply(answers)
