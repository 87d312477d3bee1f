-- Executors' state: reading a key, checking that an attempt's reads still hold, and committing its writes.
--
-- A task that has lost a conflict reserves each key that it reads on its next attempt. Until that attempt ends, no
-- later task may write the key. So the earliest of the tasks that compete for a key always commits. A write
-- ends the key's reservation, so a task that still has its own knows that nobody has changed the key.
--
-- A task whose SQL is about to commit cannot lose any more. So it reserves each key that it has read, ahead of all
-- other tasks, until it is settled.

local keys = require('keys')
local lanes = require('lanes')
local now = require('clock').now
local status = require('status')
local store = require('store')

local STATE, EXPIRIES = keys.fixed('state'), keys.fixed('state-expiries')
local RESERVATIONS = keys.fixed('reservations')

-- Just inside 2^63, with room for the rounding of a double.
local LARGEST_INTEGER = 9.2233720368547e18

-- The `since` of a committing task's reservation.
local COMMITTING = -1

local state = {}

local function field_of(executor, name)
  return executor .. '\0' .. name
end

local function has_expired(field)
  return (tonumber(store.call('ZSCORE', EXPIRIES, field)) or math.huge) <= now
end

-- Returns the value or false, and its hash or ''. The sweep may come later than the expiry.
function state.read(executor, name)
  local field = field_of(executor, name)
  local value = not has_expired(field) and store.call('HGET', STATE, field)
  return value, value and redis.sha1hex(value) or ''
end

-- Since when a running task has been trying to commit. A task that loses a conflict keeps this as its due time.
function state.competing_since(fields)
  return lanes.is_for_a_key(fields.lane) and fields.due or fields.claimed
end

local function earlier_holder(field, id, since)
  local holder = store.unpack(store.call('HGET', RESERVATIONS, field))
  local is_earlier = holder and (holder.since < since or (holder.since == since and holder.id < id))
  return is_earlier and holder.id ~= id and holder or nil
end

local any_reservations

-- The caller saves the status, which lists the keys.
function state.reserve(executor, name, id, fields, is_committing)
  local field, since = field_of(executor, name), is_committing and COMMITTING or state.competing_since(fields)
  if not earlier_holder(field, id, since) then
    store.write('HSET', RESERVATIONS, field, cmsgpack.pack({ id = id, since = since }))
    any_reservations, fields.reserved = 1, fields.reserved or {}
    table.insert(fields.reserved, name)
  end
end

local function is_reserved_by(id, field)
  local holder = store.unpack(store.call('HGET', RESERVATIONS, field))
  return holder and holder.id == id
end

function state.release(executor, id, names)
  for _, name in ipairs(names) do
    if is_reserved_by(id, field_of(executor, name)) then
      store.write('HDEL', RESERVATIONS, field_of(executor, name))
    end
  end
end

local function can_add(value, by)
  local is_integer = value == '0' or (#value <= 20 and string.find(value, '^-?[1-9]%d*$'))
  return is_integer and math.max(math.abs(value), math.abs(value + by)) <= LARGEST_INTEGER
end

-- What an attempt must do about another task's reservation of a key, if anything.
local function obstacle(executor, key, id, fields, was_read, phase)
  local holder = earlier_holder(field_of(executor, key), id, state.competing_since(fields))
  if not holder then
    return
  elseif holder.since == COMMITTING then
    return status.decode(store.call('HGET', status.key, holder.id)).state == 'running' and 'reserved' or 'blocked'
  elseif phase == 'committed' then
    return
  -- There is no use in waiting if what was read is about to change, or while the holder may need this attempt's locks.
  elseif was_read or phase == 'preparing' then
    return 'conflict'
  end
  return phase ~= 'hurried' and 'reserved' or nil
end

-- reads: {key, hash}; writes: {key, value, ttl_ms}, or {key, by}, or {key} to delete
-- phase: 'preparing' before the attempt's SQL commits, and 'committed' after; 'hurried' if its daemon is stopping, so
--        that it waits only for tasks that are committing; otherwise nil
-- Returns nothing if the writes may commit. Otherwise 'refused' and why; or a key, after 'conflict', 'reserved' if the
-- same writes can commit later, or 'blocked' if that depends on a commit that is in doubt.
function state.check(executor, id, fields, reads, writes, phase)
  local was_read, waits_for = {}, nil
  for _, read in ipairs(phase == 'committed' and {} or reads) do
    -- A reserved value may expire because the writes that would have kept it are waiting for this very attempt.
    local has_changed = select(2, state.read(executor, read.key)) ~= read.hash
    if has_changed and not is_reserved_by(id, field_of(executor, read.key)) then
      return 'conflict', read.key
    end
    was_read[read.key] = true
  end
  for _, write in ipairs(writes) do
    if write.by and not can_add(state.read(executor, write.key) or '0', write.by) then
      return 'refused', 'cannot increment the state key ' .. cjson.encode(write.key)
        .. ': its value is not an integer, or would overflow'
    end
  end
  any_reservations = any_reservations or store.call('EXISTS', RESERVATIONS)
  for _, uses in ipairs(any_reservations == 1 and { writes, phase == 'preparing' and reads or nil } or {}) do
    for _, use in ipairs(uses) do
      local kind = obstacle(executor, use.key, id, fields, was_read[use.key], phase)
      if kind == 'reserved' then
        waits_for = use.key
      elseif kind then
        return kind, use.key
      end
    end
  end
  return waits_for and 'reserved', waits_for
end

function state.commit(executor, write)
  local field = field_of(executor, write.key)
  if any_reservations == 1 then
    store.write('HDEL', RESERVATIONS, field)
  end
  if write.by and not has_expired(field) then
    return store.call('HINCRBY', STATE, field, write.by)
  elseif write.by or write.value then
    store.write('HSET', STATE, field, write.by or ARGV[write.value])
  else
    store.write('HDEL', STATE, field)
  end
  if write.ttl_ms then
    store.write('ZADD', EXPIRIES, store.decimal(now + write.ttl_ms), field)
  else
    store.write('ZREM', EXPIRIES, field)
  end
end

-- Drops up to `most` expired values, and returns how many.
function state.sweep(most)
  local fields = store.up_to(EXPIRIES, now, most)
  for _, field in ipairs(fields) do
    store.write('HDEL', STATE, field)
    store.write('ZREM', EXPIRIES, field)
  end
  return #fields
end

return state
