-- Where a scheduled task waits.
--
-- Most wait in their executor's `due` set. A grouped task waits in its group's line until its first attempt, and
-- from then on holds the group, so its retries wait in `due`. A lane is a line for tasks that must run a few at
-- a time; its name is not UTF-8, so it is no group's. `turns` has the lines that may have a task to start.

local SUSPECTS, CONFLICTS = '\255suspects', '\255conflicts'

local function line_name(executor, line)
  return executor .. struct.pack('>BI2', 0, #line) .. line
end

local function line_of(t)
  if t.lane ~= '' then
    return t.lane
  elseif t.group ~= '' and not t.holds then
    return t.group
  end
end

-- The key sorts tasks that are due together in the order in which their producer made them.
local function place_in_line(t, line)
  return line_name(t.executor, line) .. struct.pack('>I6', due_of(t)) .. t.key .. t.id
end

local function front_of_line(name, most)
  return call('ZRANGEBYLEX', key.lines, '[' .. name, '(' .. name .. '\255', 'LIMIT', '0', decimal(most))
end

-- Returns the due time and the id.
local function read_place(name, place)
  return (struct.unpack('>I6', place, #name + 1)), string.sub(place, #name + DUE_BYTES + 17)
end

-- An overdue line goes behind those that already wait, which is how groups take turns.
local function give_turn(executor, line, due)
  due = math.max(due, now)
  write('ZADD LT', key['turns:' .. executor], decimal(due), line)
  wake(executor, due)
end

local function review_turn(executor, line)
  local name = line_name(executor, line)
  local place = front_of_line(name, 1)[1]
  if place then
    give_turn(executor, line, (read_place(name, place)))
  else
    write('ZREM', key['turns:' .. executor], line)
  end
end

local function let_go(executor, line)
  add_to(key.holders, line_name(executor, line), -1)
  review_turn(executor, line)
end

local function let_go_of_group(t)
  if t.holds then
    t.holds = false
    let_go(t.executor, t.group)
  end
end

-- A lost lease may hide a start, so it too ends the wait that `expires` limits.
local function expiry_of(t)
  return t.expires > 0 and not t.ran and t.lost == 0 and t.first_due + t.expires
end

local function enqueue(t)
  local line, due = line_of(t), due_of(t)
  if line then
    write('ZADD', key.lines, '0', place_in_line(t, line))
    give_turn(t.executor, line, due)
  else
    write('ZADD', key['due:' .. t.executor], decimal(due), t.id)
    wake(t.executor, due)
  end
  if expiry_of(t) then
    write('ZADD', key.expiries, decimal(expiry_of(t)), t.id)
  end
  count(t.executor, SCHEDULED, 1)
end

-- For a task that is already out of its line or `due` set.
local function stop_waiting(t)
  if t.expires > 0 then
    write('ZREM', key.expiries, t.id)
  end
  count(t.executor, SCHEDULED, -1)
end

local function dequeue(t)
  local line = line_of(t)
  if line then
    write('ZREM', key.lines, place_in_line(t, line))
    review_turn(t.executor, line)
  else
    write('ZREM', key['due:' .. t.executor], t.id)
  end
  stop_waiting(t)
end

-- No executor has the empty name, so in `paused` it stands for intake.
local function intake_is_paused()
  return call('SISMEMBER', key.paused, '') == 1
end
