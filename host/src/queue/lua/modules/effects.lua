-- An attempt's effects: checked as a whole, then committed as a whole. Lua does not roll back, so all that can fail
-- comes before the first write that cannot be undone.
--
-- effects: reads and writes (see state.lua); messages (see streams.lua); executors, whose tasks the follow-ups may
--          touch; follow_ups, each {id, header, payload, at or delay} or {id} to cancel, with `chosen` if the guest
--          chose the id

local clock = require('clock')
local finished_ids = require('finished_ids')
local keys = require('keys')
local record = require('record')
local state = require('state')
local store = require('store')
local streams = require('streams')
local tasks = require('tasks')

local effects = {
  -- The ids of the tasks that follow-ups have changed in this call.
  touched = {},
}

-- The types of an executor's keys, in the order of `keys.of_executor`.
local EXECUTOR_KEY_TYPES = { 'zset', 'hash', 'zset' }

local sound_executors = {}

-- The queue's own keys that a settlement may write to without having read them, by a command that reads their type.
-- Other modules of the script declare them.
local QUEUE_KEYS = {
  HLEN = {
    'tasks', 'blobs', 'results', 'failures', 'failure-bytes', 'counts', 'claims', 'stops', 'histories', 'state',
    'reservations', 'finished-ids', 'claims-settled',
  },
  ZCARD = {
    'headers', 'lines', 'expiries', 'leases', 'dead', 'history-ages', 'history-by-tasks', 'history-by-bytes',
    'state-expiries', 'receipt-times',
  },
}

local function check_keys(executor)
  if not sound_executors[executor] then
    for i, key in ipairs(keys.of_executor(executor)) do
      local kind = store.call('TYPE', key).ok
      if kind ~= 'none' and kind ~= EXECUTOR_KEY_TYPES[i] then
        return 'the key ' .. key .. ' holds a ' .. kind .. ', which ondue did not put there'
      end
    end
    sound_executors[executor] = true
  end
end

-- Fails the whole call, before any effect, if another program has put something else under one of the queue's keys, or
-- under a key of an executor whose tasks it settles.
function effects.check_keys_of_call(executors)
  for command, names in pairs(QUEUE_KEYS) do
    for _, name in ipairs(names) do
      store.call(command, keys.fixed(name))
    end
  end
  for _, executor in ipairs(executors) do
    local reason = check_keys(executor)
    assert(not reason, reason)
  end
end

local function check_follow_up(follow_up, allowed)
  local old = follow_up.chosen and record.load(follow_up.id) or nil
  for _, other in ipairs({ old, old and old.status.replaced and tasks.replacement_of(old.id) or nil }) do
    if not allowed[other.executor] then
      return 'the task ' .. follow_up.id .. ' belongs to the executor ' .. cjson.encode(other.executor)
        .. ', which is not in allow_schedule'
    end
  end
  return old and check_keys(old.executor) or follow_up.executor and check_keys(follow_up.executor)
end

local function find_fault(executor, id, fields, wanted, phase)
  local reason
  for _, follow_up in ipairs(wanted.follow_ups) do
    reason = reason or check_follow_up(follow_up, wanted.executors)
  end
  if reason then
    return 'refused', reason
  end
  return state.check(executor, id, fields, wanted.reads, wanted.writes, phase)
end

local function check(...)
  local is_sound, kind, detail = pcall(find_fault, ...)
  if not is_sound then
    return 'refused', 'cannot check its effects: ' .. tostring(type(kind) == 'table' and kind.err or kind)
  end
  return kind, detail
end

-- Before an attempt's SQL commits: checks the effects, and reserves the state that it has read. The caller saves the
-- status. If this returns what `state.check` does, nothing has changed.
function effects.prepare(executor, id, fields, wanted)
  local kind, detail = check(executor, id, fields, wanted, 'preparing')
  detail = detail or streams.check(wanted.messages, 1)
  if detail then
    return kind or 'refused', detail
  end
  for _, read in ipairs(wanted.reads) do
    state.reserve(executor, read.key, id, fields, true)
  end
end

-- Checks the effects and publishes the messages. If that returns nothing, the caller must go on to `commit`. Otherwise
-- nothing has changed, and it returns what `state.check` does, which also explains `phase`.
function effects.begin(executor, id, fields, wanted, phase)
  local kind, detail = check(executor, id, fields, wanted, phase)
  if kind then
    return kind, detail
  end
  local reason = streams.publish(wanted.messages)
  return reason and 'refused', reason
end

-- A replacement that came during the attempt is newer than what the attempt says about its own id.
function effects.commit(executor, id, wanted, was_replaced)
  for _, write in ipairs(wanted.writes) do
    state.commit(executor, write)
  end
  for _, follow_up in ipairs(wanted.follow_ups) do
    if not (was_replaced and follow_up.id == id) then
      local old = follow_up.chosen and record.load(follow_up.id) or nil
      effects.touched[follow_up.id] = true
      if follow_up.header then
        if follow_up.chosen and not old then
          finished_ids.forget(follow_up.id)
        end
        tasks.schedule(follow_up.id, ARGV[follow_up.header], ARGV[follow_up.payload], clock.due_time(follow_up), old)
      elseif old then
        tasks.cancel(old, 'cancelled by the task ' .. id)
      end
    end
  end
end

return effects
