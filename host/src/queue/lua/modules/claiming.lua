-- Claiming due tasks for some executors, within their limits: one batch in all, for the first executors first.
--
-- A want is {executor, token, most, digest, marks_starts, group_concurrency}, with any of concurrency, rate and
-- group_rate. What it gets has:
--   ids, specs   the tasks; the caller reads their blobs
--   statuses     {index, status} for each task that had a status before
--   taken        how many left the due set, with those that expired or were put off
--   next         when to ask again, or 0 for at once; left out if that is unknown
--   is_limited   a hold or a limit lets no task start before `next`
--   start_by     under a rate, the time before which the guests must start

local claims = require('claims')
local counts = require('counts')
local due = require('due')
local envelope = require('input').envelope
local holds = require('holds')
local lanes = require('lanes')
local lines = require('lines')
local now = require('clock').now
local rates = require('rates')
local record = require('record')
local status = require('status')
local tasks = require('tasks')
local waiting = require('waiting')

-- A task that its group's rate has put off is looked at again this soon, in case the manifest has changed.
local LONGEST_GROUP_WAIT_MS = 60000
-- A line shows one task at a time, so a line with room for several takes a round for each. This bounds the call.
local MOST_ROUNDS = 32

local claiming = {}

local tasks_left, bytes_left = envelope.batch_tasks, envelope.batch_bytes

local function spend(got, name, rate, slot, count)
  local next_slot, start_by = rates.spend(name, rate, slot, count)
  got.start_by = math.min(got.start_by or start_by, start_by)
  return next_slot
end

-- Counts a start against its group's rate, or puts the task off.
local function group_rate_allows(want, got, task)
  local name = lines.prefix(want.executor, task.group)
  local allowed, slot = rates.allowance(name, want.group_rate)
  if allowed > 0 then
    spend(got, name, want.group_rate, slot, 1)
  else
    due.add(want.executor, task.id, math.min(math.ceil(slot), now + LONGEST_GROUP_WAIT_MS))
  end
  return allowed > 0
end

-- For a task that is out of the due set. If it may not start, it has expired or waits again.
-- The second result is whether another task has come to the front of its line.
local function may_start(want, got, task)
  if (waiting.expiry_of(task) or now) < now then
    tasks.expire(task)
    return false
  end
  local line, lane = waiting.line_of(task), task.status.lane
  local width = lane and lanes.width(lane) or want.group_concurrency
  if line and not lines.check_room(want.executor, line, width) then
    return false
  elseif task.group and want.group_rate and not group_rate_allows(want, got, task) then
    return false
  end
  waiting.forget_expiry(task)
  return true, line and lines.hold(want.executor, line, width)
end

-- Reads due tasks, and cuts `ids` to the bytes that are left. Most have neither a status nor options, so nothing
-- can hold them back, and only the others are decoded.
local function read_due(executor, ids)
  local decoded, line_names = {}, {}
  local specs, statuses = record.read_all(ids)
  for i = 1, #ids do
    local spec = specs[i]
    if bytes_left <= 0 then
      ids[i] = nil
    elseif spec and (statuses[i] or record.has_options(spec)) then
      local task = record.decode(ids[i], spec, status.decode(statuses[i]))
      task.executor = executor
      decoded[i], line_names[#line_names + 1] = task, waiting.line_of(task)
      bytes_left = bytes_left - #spec - task.blob_bytes
    elseif spec then
      bytes_left = bytes_left - #spec
    end
  end
  if line_names[1] then
    lines.prefetch(executor, line_names)
  end
  return specs, statuses, decoded
end

-- The one way in which tasks become running. They have the same status, are out of the due set, and hold their line if
-- they have one. Returns their new status's bytes.
local function begin(want, ids, fields)
  fields.state, fields.attempts = 'running', fields.attempts + 1
  fields.token, fields.claimed, fields.claim_digest = want.token, now, ARGV[want.digest]
  counts.add(want.executor, 'scheduled', -#ids)
  counts.add(want.executor, 'running', #ids)
  return status.save(ids, fields)
end

-- Returns whether more tasks have become due meanwhile.
local function take(want, got, most)
  local executor = want.executor
  local ids, remove_first = due.peek(executor, most)
  local specs, statuses, decoded = read_due(executor, ids)
  if not ids[1] then
    return false
  end
  remove_first(#ids)
  got.taken = got.taken + #ids

  -- Tasks on their first attempt differ only in having a group, so they form two batches. Any other is one by itself.
  local ungrouped, grouped, has_more = {}, {}, false
  local got_ids, got_specs, n = got.ids, got.specs, #got.ids
  for i, id in ipairs(ids) do
    local task, may = decoded[i], specs[i]
    if task then
      local has_next
      may, has_next = may_start(want, got, task)
      has_more = has_more or has_next
    elseif not may then
      counts.add(executor, 'scheduled', -1)
    end
    if may then
      n = n + 1
      got_ids[n], got_specs[n] = id, specs[i]
      if statuses[i] then
        task.status.holds_group = task.group ~= nil
        table.insert(got.statuses, { n - 1, begin(want, { id }, task.status) })
      else
        local batch = task and task.group and grouped or ungrouped
        batch[#batch + 1] = id
      end
    end
  end
  for _, first_attempts in ipairs({ ungrouped, grouped }) do
    if first_attempts[1] then
      local fields = status.decode()
      fields.holds_group = first_attempts == grouped
      begin(want, first_attempts, fields)
    end
  end
  return has_more
end

local function claim(want, got, lease_ms)
  local executor = want.executor
  local free = holds.is_held(holds.scope_of(executor)) and 0 or math.huge
  if want.concurrency then
    free = math.min(free, want.concurrency - counts.get(executor, 'running'))
  end
  local allowed, slot = math.huge, 0
  if want.rate then
    allowed, slot = rates.allowance(executor, want.rate)
  end
  -- An executor at its limit is told so even when the batch is used up, or it would ask again at once.
  if (tasks_left <= 0 or bytes_left <= 0) and math.min(free, allowed) > 0 then
    got.next = 0
    return
  end

  local room = math.min(want.most, tasks_left, free, allowed)
  for _ = 1, MOST_ROUNDS do
    if got.taken >= room or bytes_left <= 0 or not take(want, got, room - got.taken) then
      break
    end
  end
  tasks_left = tasks_left - got.taken

  local count = #got.ids
  if count > 0 then
    slot = want.rate and spend(got, executor, want.rate, slot, count) or slot
    local claimed = { executor = executor, ids = got.ids, marks_starts = want.marks_starts, start_by = got.start_by }
    claims.open(want.token, claimed, lease_ms)
  end
  local head = due.publish_head(executor)
  if count >= free then
    got.is_limited = true
  elseif head then
    local time = math.max(head, math.ceil(slot))
    got.next, got.is_limited = time > now and time or 0, slot > math.max(head, now)
  end
end

-- The reply to this token was lost, so this gives the same tasks again.
local function repeat_claim(want, got, earlier, lease_ms)
  local found = record.load_all(earlier.ids)
  for i = 1, #earlier.ids do
    local task, n = found[i], #got.ids
    if task and task.status.token == want.token then
      got.ids[n + 1], got.specs[n + 1], got.statuses[n + 1] = task.id, task.spec, { n, cmsgpack.pack(task.status) }
      bytes_left = bytes_left - #task.spec - task.blob_bytes
    end
  end
  tasks_left, got.next, got.start_by = tasks_left - #earlier.ids, 0, earlier.start_by
  claims.renew(want.token, lease_ms)
end

function claiming.claim_all(wants, lease_ms)
  local tokens, answers = {}, {}
  for i, want in ipairs(wants) do
    tokens[i] = want.token
  end
  local earlier = claims.load_all(tokens)
  for i, want in ipairs(wants) do
    answers[i] = { ids = {}, specs = {}, statuses = {}, taken = 0 }
    if earlier[i] then
      repeat_claim(want, answers[i], earlier[i], lease_ms)
    else
      claim(want, answers[i], lease_ms)
    end
  end
  return answers
end

return claiming
