-- Lines: tasks that must run in order, only a few at a time. Each group of an executor has one, and so has each lane.
--
-- The tasks that have a line's turn are its holders. While the line has room for another holder, its first task, the
-- front, is in the executor's due set, where a claim finds it. The tasks behind that are in the sorted set `lines`.
--
-- A place in a line is the due time, the task's key and its id. The key sorts tasks that are due together in the order
-- in which their producer made them.

local due = require('due')
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local LINES = keys.fixed('lines')

local ID_IN_PLACE = 6 + 16 + 1
-- Six bytes from each of these cover a place's time and key.
local PLACE_PARTS = { 1, 7, 13, 17 }

local lines = {}

-- What a line's members in `lines` start with.
function lines.prefix(executor, name)
  return executor .. struct.pack('>BI2', 0, #name) .. name
end

-- By executor, then by name: the lines that this call has read, each {holders, behind, has_room, front}.
local loaded = {}

local function decode(stored)
  if not stored or #stored < 9 then
    return { holders = 0, behind = 0, has_room = true, front = '' }
  end
  local holders, behind, has_room, at = struct.unpack('>I4I4B', stored)
  return { holders = holders, behind = behind, has_room = has_room == 1, front = string.sub(stored, at) }
end

-- Reads many lines with one command.
function lines.prefetch(executor, names)
  local known = loaded[executor] or {}
  loaded[executor] = known
  for i, stored in ipairs(store.values(keys.named('groups:' .. executor), names)) do
    known[names[i]] = known[names[i]] or decode(stored)
  end
end

local function get(executor, name)
  if not (loaded[executor] and loaded[executor][name]) then
    lines.prefetch(executor, { name })
  end
  return loaded[executor][name]
end

store.before_flush(function()
  for executor, known in pairs(loaded) do
    local key, emptied = keys.named('groups:' .. executor), {}
    for name, line in pairs(known) do
      if line.holders + line.behind == 0 and line.front == '' then
        emptied[#emptied + 1] = name
      else
        local counts = struct.pack('>I4I4B', line.holders, line.behind, line.has_room and 1 or 0)
        store.write('HSET', key, name, counts .. line.front)
      end
    end
    for _, name in ipairs(emptied) do
      store.write('HDEL', key, name)
    end
  end
end)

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
  store.write('ZADD', LINES, '0', lines.prefix(executor, name) .. place)
  line.behind, line.has_unsent = line.behind + 1, true
end

-- Brings the next task to the front, if the line has room. An overdue task goes behind all that is due already, which
-- is how groups take turns. Returns whether there was one.
local function advance(executor, name, line)
  if line.behind == 0 or not line.has_room or line.front ~= '' then
    return false
  end
  local prefix = lines.prefix(executor, name)
  -- Other lines' writes to this key can stay gathered.
  local read = line.has_unsent and store.call or redis.call
  local member = read('ZRANGEBYLEX', LINES, '[' .. prefix, '(' .. prefix .. '\255', 'LIMIT', '0', '1')[1]
  if not member then
    line.behind = 0
    return false
  end
  store.write('ZREM', LINES, member)
  line.front, line.behind, line.has_unsent = string.sub(member, #prefix + 1), line.behind - 1, true
  due.add(executor, string.sub(line.front, ID_IN_PLACE), math.max(struct.unpack('>I6', line.front), now))
  return true
end

function lines.join(executor, name, time, key, id)
  local line, place = get(executor, name), struct.pack('>I6', time) .. key .. id
  if line.front ~= '' and is_ahead(place, line.front) then
    due.remove(executor, string.sub(line.front, ID_IN_PLACE))
    stand_behind(executor, name, line, line.front)
  elseif line.front ~= '' or not line.has_room then
    return stand_behind(executor, name, line, place)
  end
  line.front = place
  due.add(executor, id, time)
end

function lines.leave(executor, name, time, key, id)
  local line, place = get(executor, name), struct.pack('>I6', time) .. key .. id
  if line.front == place then
    due.remove(executor, id)
    line.front = ''
    advance(executor, name, line)
  else
    store.write('ZREM', LINES, lines.prefix(executor, name) .. place)
    line.behind, line.has_unsent = math.max(line.behind - 1, 0), true
  end
end

-- For a front that a claim has taken from the due set. If the manifest has lowered the line's `width`, there may be no
-- room after all, and the front goes back into the line.
function lines.check_room(executor, name, width)
  local line = get(executor, name)
  if line.holders >= width then
    stand_behind(executor, name, line, line.front)
    line.front, line.has_room = '', false
  end
  return line.holders < width
end

-- Makes that front a holder. Returns whether another task has come to the front.
function lines.hold(executor, name, width)
  local line = get(executor, name)
  line.front, line.holders, line.has_room = '', line.holders + 1, line.holders + 1 < width
  return advance(executor, name, line)
end

-- Ends one holder's turn.
function lines.release(executor, name)
  local line = get(executor, name)
  line.holders, line.has_room = math.max(line.holders - 1, 0), true
  advance(executor, name, line)
end

return lines
