-- Where a scheduled task waits.
--
-- Claims look only at the executor's `due` set. A grouped task waits in its group's line until its first attempt:
-- the front of the line is in `due` while the group has room, and the rest are in `lines`. From its first attempt
-- a task holds its group, so its retries wait in `due` too. A lane is a line for tasks that must run a few at a
-- time; its name is not UTF-8, so it is no group's.
--
-- A place in a line is the due time, the task's key and its id. The key sorts tasks that are due together in the
-- order in which their producer made them.

local SUSPECTS, CONFLICTS = '\255suspects', '\255conflicts'
local ID_IN_PLACE = DUE_BYTES + 16 + 1

local function line_name(executor, name)
  return executor .. struct.pack('>BI2', 0, #name) .. name
end

-- By executor and name: {holders, behind (how many are in `lines`), open (it has room), front}.
local lines = {}

local function read_line(stored)
  if not stored then
    return { holders = 0, behind = 0, open = true, front = '' }
  end
  local holders, behind, open, at = struct.unpack('>I4I4B', stored)
  return { holders = holders, behind = behind, open = open == 1, front = string.sub(stored, at) }
end

local function known_lines(executor)
  lines[executor] = lines[executor] or {}
  return lines[executor]
end

local function get_line(executor, name)
  local known = lines[executor] or known_lines(executor)
  local line = known[name]
  if not line then
    line = read_line(call('HGET', key['groups:' .. executor], name))
    known[name] = line
  end
  return line
end

-- Reads many lines with one command.
local function expect_lines(executor, names)
  local known = known_lines(executor)
  for i, stored in ipairs(values(key['groups:' .. executor], names)) do
    known[names[i]] = known[names[i]] or read_line(stored)
  end
end

before_reply[#before_reply + 1] = function()
  for executor, known in pairs(lines) do
    local groups, emptied = key['groups:' .. executor], {}
    for name, line in pairs(known) do
      if line.holders + line.behind == 0 and line.front == '' then
        emptied[#emptied + 1] = name
      else
        local numbers = struct.pack('>I4I4B', line.holders, line.behind, line.open and 1 or 0)
        write('HSET', groups, name, numbers .. line.front)
      end
    end
    for _, name in ipairs(emptied) do
      write('HDEL', groups, name)
    end
  end
end

local due_keys = {}

local function make_due(executor, id, time)
  local due = due_keys[executor]
  if not due then
    due = key['due:' .. executor]
    due_keys[executor] = due
  end
  write('ZADD', due, decimal(time), id)
  if time < (wakes[executor] or math.huge) then
    wakes[executor] = time
  end
end

-- Six bytes from each of these cover the time and the key.
local PLACE_PARTS = { 1, 7, 13, 17 }

-- Lua's own `<` on strings follows the server's locale.
local function is_ahead(place, other)
  for _, at in ipairs(PLACE_PARTS) do
    local a, b = struct.unpack('>I6', place, at), struct.unpack('>I6', other, at)
    if a ~= b then
      return a < b
    end
  end
  return false
end

local function stand_behind(executor, name, line, place)
  write('ZADD', key.lines, '0', line_name(executor, name) .. place)
  line.behind, line.has_unsent = line.behind + 1, true
end

-- An overdue task that comes to the front goes behind what is due already, which is how groups take turns.
local function advance(executor, name, line)
  if line.behind > 0 and line.open and line.front == '' then
    local prefix = line_name(executor, name)
    -- Only this line's own writes need to be sent first.
    local read = line.has_unsent and call or redis.call
    local member = read('ZRANGEBYLEX', key.lines, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', '0', '1')[1]
    if not member then
      line.behind = 0
      return
    end
    write('ZREM', key.lines, member)
    line.front, line.behind, line.has_unsent = string.sub(member, #prefix + 1), line.behind - 1, true
    make_due(executor, string.sub(line.front, ID_IN_PLACE), math.max(struct.unpack('>I6', line.front), now))
  end
end

local function join_line(executor, name, due, task_key, id)
  local line, place = get_line(executor, name), struct.pack('>I6', due) .. task_key .. id
  if line.front ~= '' and is_ahead(place, line.front) then
    write('ZREM', key['due:' .. executor], string.sub(line.front, ID_IN_PLACE))
    stand_behind(executor, name, line, line.front)
  elseif line.front ~= '' or not line.open then
    return stand_behind(executor, name, line, place)
  end
  line.front = place
  make_due(executor, id, due)
end

-- For a front that is out of `due` and will not hold the line.
local function vacate_front(executor, name)
  local line = get_line(executor, name)
  line.front = ''
  advance(executor, name, line)
end

local function let_go(executor, name)
  local line = get_line(executor, name)
  line.holders, line.open = math.max(line.holders - 1, 0), true
  advance(executor, name, line)
end

local function let_go_of_group(t)
  if t.holds then
    t.holds = false
    let_go(t.executor, t.group)
  end
end

local function line_of(t)
  if t.lane ~= '' then
    return t.lane
  elseif t.group ~= '' and not t.holds then
    return t.group
  end
end

-- A lost lease may hide a start, so it too ends the wait that `expires` limits.
local function expiry_of(t)
  return t.expires > 0 and not t.ran and t.lost == 0 and t.first_due + t.expires
end

local function start_waiting(executor, id, due, line, task_key, expiry)
  if line then
    join_line(executor, line, due, task_key, id)
  else
    make_due(executor, id, due)
  end
  if expiry then
    write('ZADD', key.expiries, decimal(expiry), id)
  end
  count(executor, SCHEDULED, 1)
end

local function enqueue(t)
  start_waiting(t.executor, t.id, due_of(t), line_of(t), t.key, expiry_of(t))
end

-- For a task that is already out of its line or `due`.
local function stop_waiting(t)
  if t.expires > 0 then
    write('ZREM', key.expiries, t.id)
  end
  count(t.executor, SCHEDULED, -1)
end

local function dequeue(t)
  local name = line_of(t)
  local line, place = name and get_line(t.executor, name), struct.pack('>I6', due_of(t)) .. t.key .. t.id
  if line and line.front ~= place then
    write('ZREM', key.lines, line_name(t.executor, name) .. place)
    line.behind, line.has_unsent = math.max(line.behind - 1, 0), true
  else
    write('ZREM', key['due:' .. t.executor], t.id)
    if line then
      vacate_front(t.executor, name)
    end
  end
  stop_waiting(t)
end
