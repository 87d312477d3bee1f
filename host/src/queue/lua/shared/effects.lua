-- An attempt's effects: checked as a whole, then committed as a whole.
-- effects: reads {key, hash ('' if absent)}; writes {key, value, ttl_ms} or {key, by} or {key} to delete;
--          messages {stream, fields, max_len}; follow_ups {id, head, payload, at or delay} or {id} to cancel,
--          with `chosen` if the guest chose the id; executors, whose tasks the follow-ups may touch

-- The ids that follow-ups have changed in this call.
local touched = {}

local function state_field(executor, name)
  return executor .. '\0' .. name
end

-- The sweep may come later than the expiry.
local function read_state(field)
  local expiry = tonumber(call('ZSCORE', key['state-expiries'], field))
  if expiry and expiry <= now then
    return false, true
  end
  return call('HGET', key.state, field), false
end

local function check_state(t, effects)
  for _, read in ipairs(effects.reads) do
    local value = read_state(state_field(t.executor, read.key))
    if (value and redis.sha1hex(value) or '') ~= read.hash then
      return 'conflict', 'the state key ' .. cjson.encode(read.key) .. ' changed during the attempt'
    end
  end
  for _, change in ipairs(effects.writes) do
    if change.by then
      local value = read_state(state_field(t.executor, change.key)) or '0'
      local is_integer = value == '0' or (#value <= 20 and string.find(value, '^-?[1-9]%d*$'))
      -- Just inside 2^63, with room for the rounding of a double.
      if not is_integer or math.max(math.abs(value), math.abs(value + change.by)) > 9.2233720368547e18 then
        return 'refused', 'cannot increment the state key ' .. cjson.encode(change.key)
          .. ': its value is not an integer, or would overflow'
      end
    end
  end
end

-- Only XADD is not needed for anything else, so only its lack could first show halfway through a commit.
local function may_publish(stream)
  if redis.acl_check_cmd then
    return redis.acl_check_cmd('XADD', stream, '*', 'a', 'b')
  end
  -- Redis 6.2 cannot be asked, but this id is always refused, after the permission.
  return string.find(redis.pcall('XADD', stream, '0-0', 'a', 'b').err, '0-0', 1, true)
end

local sound_streams = {}

-- Returns 'conflict' or 'refused' and the reason, or nothing.
local function check_effects(t, effects)
  for _, message in ipairs(effects.messages) do
    local stream = key['stream:' .. message.stream]
    if not sound_streams[stream] then
      local kind = call('TYPE', stream).ok
      if kind ~= 'stream' and kind ~= 'none' then
        return 'refused', 'the key ' .. stream .. ' holds a ' .. kind .. ', not a stream'
      elseif not may_publish(stream) then
        return 'refused', "the daemon's Redis user may not XADD to " .. stream
      end
      sound_streams[stream] = true
    end
  end
  for _, follow_up in ipairs(effects.follow_ups) do
    local old = follow_up.chosen and load(follow_up.id) or nil
    for _, other in ipairs({ old, old and replacement_of(old) }) do
      if other and not effects.executors[other.executor] then
        return 'refused', 'the task ' .. follow_up.id .. ' belongs to the executor ' .. cjson.encode(other.executor)
          .. ', which is not in allow_schedule'
      end
    end
  end
  return check_state(t, effects)
end

local function commit_write(field, change)
  if change.by then
    local _, expired = read_state(field)
    if not expired then
      return call('HINCRBY', key.state, field, change.by)
    end
  end
  if change.by or change.value then
    write('HSET', key.state, field, change.by or ARGV[change.value])
  else
    write('HDEL', key.state, field)
  end
  if change.ttl_ms then
    write('ZADD', key['state-expiries'], decimal(now + change.ttl_ms), field)
  else
    write('ZREM', key['state-expiries'], field)
  end
end

-- A replacement that came during the attempt is newer than what the attempt says of its own id.
local function commit_effects(t, effects, was_replaced)
  for _, change in ipairs(effects.writes) do
    commit_write(state_field(t.executor, change.key), change)
  end
  for _, message in ipairs(effects.messages) do
    local arguments = message.max_len and { 'MAXLEN', '~', message.max_len, '*' } or { '*' }
    for _, index in ipairs(message.fields) do
      arguments[#arguments + 1] = ARGV[index]
    end
    call('XADD', key['stream:' .. message.stream], unpack(arguments))
  end
  for _, follow_up in ipairs(effects.follow_ups) do
    local old = follow_up.chosen and load(follow_up.id)
    touched[follow_up.id] = true
    local is_outdated = was_replaced and follow_up.id == t.id
    if follow_up.head and not is_outdated then
      put(follow_up.id, ARGV[follow_up.head], ARGV[follow_up.payload], due_time(follow_up), old)
    elseif old and not is_outdated then
      cancel(old, 'cancelled by the task ' .. t.id)
    end
  end
end
