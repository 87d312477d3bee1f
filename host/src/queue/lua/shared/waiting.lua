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

-- For each executor: its `groups` key; by name, the lines that have only been read, as they are `stored` ('' for
-- none); and those that are `parsed`, as {holders, behind (how many are in `lines`), open (it has room), front}.
local lines = {}

local function lines_of(executor)
  local known = lines[executor]
  if not known then
    known = { key = key['groups:' .. executor], stored = {}, parsed = {} }
    lines[executor] = known
  end
  return known
end

local function read_line(stored)
  if not stored or stored == '' then
    return { holders = 0, behind = 0, open = true, front = '' }
  end
  local holders, behind, open, at = struct.unpack('>I4I4B', stored)
  return { holders = holders, behind = behind, open = open == 1, front = string.sub(stored, at) }
end

local function pack_line(line)
  return struct.pack('>I4I4B', line.holders, line.behind, line.open and 1 or 0) .. line.front
end

local function get_line(executor, name)
  local known = lines_of(executor)
  local line = known.parsed[name]
  if not line then
    line = read_line(known.stored[name] or call('HGET', known.key, name))
    known.parsed[name], known.stored[name] = line, nil
  end
  return line
end

-- Reads many lines with one command.
local function expect_lines(executor, names)
  local known = lines_of(executor)
  local stored, parsed = known.stored, known.parsed
  for i, line in ipairs(values(known.key, names)) do
    if not parsed[names[i]] then
      stored[names[i]] = line or ''
    end
  end
end

before_reply[#before_reply + 1] = function()
  for _, known in pairs(lines) do
    local emptied = {}
    for name, line in pairs(known.parsed) do
      if line.holders + line.behind == 0 and line.front == '' then
        emptied[#emptied + 1] = name
      else
        write('HSET', known.key, name, pack_line(line))
      end
    end
    for _, name in ipairs(emptied) do
      write('HDEL', known.key, name)
    end
  end
end

-- Many groups never have a second task, so a line with one holder and nothing else comes and goes unparsed.
local ALONE_AND_FULL = pack_line({ holders = 1, behind = 0, open = false, front = '' })
local ALONE_AND_OPEN = pack_line({ holders = 1, behind = 0, open = true, front = '' })

-- For a line that has been expected.
local function hold_if_vacant(executor, name, width)
  local known = lines[executor]
  if known.stored[name] == '' then
    local line = width > 1 and ALONE_AND_OPEN or ALONE_AND_FULL
    known.stored[name] = line
    write('HSET', known.key, name, line)
    return true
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
  local known = lines_of(executor)
  local stored = known.stored[name]
  if stored == ALONE_AND_FULL or stored == ALONE_AND_OPEN then
    known.stored[name] = ''
    return write('HDEL', known.key, name)
  end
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
