-- What every script starts with: its request, its keys, the time, and the way it writes and replies.
--
-- KEYS[1] is the producers' sorted set, KEYS[2] this call's receipt, and the rest start with the queue's prefix.
-- ARGV[1] is the envelope and ARGV[2] the script's request, both JSON. Bytes, such as a `param`, never go
-- through JSON: a request gives their index in ARGV. The reply is MessagePack.

local envelope = cjson.decode(ARGV[1])
local request = cjson.decode(ARGV[2])

local key = { incoming = KEYS[1], receipt = KEYS[2] }
for i = 3, #KEYS do
  key[string.sub(KEYS[i], #envelope.prefix + 1)] = KEYS[i]
end

local format = tonumber(redis.call('HGET', key.meta, 'format'))
if format and format > envelope.format then
  return redis.error_reply('NEWERFORMAT ' .. format)
end

if envelope.receipt then
  local receipt = redis.call('GET', key.receipt)
  if receipt and string.sub(receipt, 1, #envelope.receipt) == envelope.receipt then
    return string.sub(receipt, #envelope.receipt + 1)
  end
end

-- At maxmemory, Redis judges a whole script by its first write: a DEL lets it through, an HSET refuses it.
if envelope.access == 'drain' then
  redis.call('DEL', key.nothing)
end
if envelope.access == 'grow' or (envelope.access == 'drain' and not format) then
  redis.call('HSETNX', key.meta, 'format', envelope.format)
end

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Redis prints Lua's numbers slowly, and some versions in exponent form.
local decimals = {}
local function decimal(n)
  local text = decimals[n]
  if not text then
    text = string.format('%d', n)
    decimals[n] = text
  end
  return text
end

-- A delay counts from the end of this millisecond, so that it is never short.
local function after(delay)
  return delay > 0 and now + 1 + delay or now
end

local function due_time(when)
  return when.at or after(when.delay)
end

-- A command costs far more than one of its arguments, so like writes to one key are sent as one command.
local unsent = {}

local function send(k)
  local command = unsent[k]
  if command then
    unsent[k] = nil
    redis.call(unpack(command))
  end
end

local function write(name, k, a, b)
  local command = unsent[k]
  local n = command and command[1] == name and #command
  -- `unpack` fails near 8,000 values.
  if n and n < 2000 then
    command[n + 1], command[n + 2] = a, b
  else
    send(k)
    unsent[k] = { name, k, a, b }
  end
end

-- Runs a command at once, after the writes that wait for its key.
local function call(name, k, ...)
  send(k)
  return redis.call(name, k, ...)
end

local function values(k, fields)
  return #fields > 0 and call('HMGET', k, unpack(fields)) or {}
end

local function first_score(k)
  return tonumber(call('ZRANGE', k, '0', '0', 'WITHSCORES')[2])
end

-- `wakes` has each executor's earliest new due time, for `heads`, which daemons watch.
local counts, wakes, history_growth = {}, {}, 0

local function count(executor, state, by)
  local states = counts[state]
  if not states then
    states = {}
    counts[state] = states
  end
  states[executor] = (states[executor] or 0) + by
end

local function add_to(k, field, by)
  if by ~= 0 and call('HINCRBY', k, field, decimal(by)) <= 0 then
    call('HDEL', k, field)
  end
end

local before_reply = {}

-- A resend gets the same answer, unless one is given for it.
local function reply(answer, answer_to_resend)
  for _, finish in ipairs(before_reply) do
    finish()
  end
  for k in pairs(unsent) do
    send(k)
  end
  for state, executors in pairs(counts) do
    for executor, by in pairs(executors) do
      add_to(key.counts, state .. ':' .. executor, by)
    end
  end
  for executor, time in pairs(wakes) do
    call('ZADD', key.heads, 'LT', decimal(time), executor)
  end
  add_to(key.meta, 'history_bytes', history_growth)
  local packed = cmsgpack.pack(answer)
  if envelope.receipt then
    local kept = answer_to_resend and cmsgpack.pack(answer_to_resend) or packed
    call('SET', key.receipt, envelope.receipt .. kept, 'PX', decimal(envelope.receipt_ms))
  end
  return packed
end

-- Only the stored task tells whose keys a command by id will touch. A script notes each such executor before
-- its first write; if any has no keys in KEYS, it returns `ask_for_keys()` and is called again with them.
local undeclared = {}

local function needs(executor)
  if not key['due:' .. executor] then
    undeclared[executor] = true
  end
end

local function ask_for_keys()
  local executors = {}
  for executor in pairs(undeclared) do
    executors[#executors + 1] = executor
  end
  return executors[1] and executors
end
