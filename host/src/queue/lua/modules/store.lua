-- Reading and writing Redis. A command costs far more than one of its arguments, so writes of one kind to one key are
-- gathered and sent as one command. A read of that key sends them first, so a script always sees its own writes.

local store = {}

-- `unpack` fails near 8,000 values. A command that has reached this many is sent before a batch is added to it.
local MOST_ARGUMENTS = 2000

-- Redis prints Lua's numbers slowly, and some versions in exponent form.
function store.decimal(n)
  return string.format('%d', n)
end

local unsent = {}

local function send(key)
  local command = unsent[key]
  if command then
    unsent[key] = nil
    redis.call(unpack(command))
  end
end

-- Returns the command to append to, and its length.
local function command_for(name, key)
  local command = unsent[key]
  local length = command and command[1] == name and #command
  if not length or length >= MOST_ARGUMENTS then
    send(key)
    command, length = { name, key }, 2
    unsent[key] = command
  end
  return command, length
end

function store.write(name, key, a, b)
  local command, n = command_for(name, key)
  command[n + 1], command[n + 2] = a, b
end

-- Gives each of a hash's fields the same value.
function store.set_all(key, fields, value)
  local command, n = command_for('HSET', key)
  for i = 1, #fields do
    command[n + 2 * i - 1], command[n + 2 * i] = fields[i], value
  end
end

-- Gives each of a sorted set's members the same score.
function store.score_all(key, members, score)
  local command, n = command_for('ZADD', key)
  local text = store.decimal(score)
  for i = 1, #members do
    command[n + 2 * i - 1], command[n + 2 * i] = text, members[i]
  end
end

-- Runs a command at once.
function store.call(name, key, ...)
  send(key)
  return redis.call(name, key, ...)
end

-- A hash's values, with `false` for each field that is absent.
function store.values(key, fields)
  return fields[1] and store.call('HMGET', key, unpack(fields)) or {}
end

-- Up to `most` members whose score is at most `score`, lowest first.
function store.up_to(key, score, most)
  return store.call('ZRANGEBYSCORE', key, '-inf', store.decimal(score), 'LIMIT', '0', store.decimal(most))
end

function store.first_score(key)
  return tonumber(store.call('ZRANGE', key, '0', '0', 'WITHSCORES')[2])
end

-- Adds to a counter in a hash, and removes the counter when it reaches zero.
function store.add(key, field, by)
  if by ~= 0 and store.call('HINCRBY', key, field, store.decimal(by)) <= 0 then
    store.call('HDEL', key, field)
  end
end

-- Unpacks a MessagePack table. Returns nil for a record that is absent or damaged, which must not stop its batch.
function store.unpack(bytes)
  if bytes then
    local is_sound, value = pcall(cmsgpack.unpack, bytes)
    return is_sound and type(value) == 'table' and value or nil
  end
end

-- A module that keeps changes in memory gives a function that writes them. That function must not
-- leave more such changes in another module.
local savers = {}

function store.before_flush(save)
  savers[#savers + 1] = save
end

function store.flush()
  for _, save in ipairs(savers) do
    save()
  end
  for key in pairs(unsent) do
    send(key)
  end
end

return store
