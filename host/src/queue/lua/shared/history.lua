-- Keeps the done and cancelled tasks within a count, a size and an age.

-- Freeing is far cheaper than copying, so a call may free more than it may move.
local MOST_FREED_BYTES = 16 * envelope.batch_bytes

-- Drops at most `most` of the oldest, and returns how many.
local function trim_history(keep, most)
  local excess = math.max(
    call('ZCARD', key.history) - keep.tasks,
    call('ZCOUNT', key.history, '-inf', decimal(now - keep.ms))
  )
  local excess_bytes = (tonumber(call('HGET', key.meta, 'history_bytes')) or 0) + history_growth - keep.bytes
  if excess <= 0 and excess_bytes <= 0 then
    return 0
  end

  local ids = call('ZRANGE', key.history, '0', decimal((excess_bytes > 0 and most or math.min(most, excess)) - 1))
  local statuses, known, dropped, freed = values(key.status, ids), {}, 0, 0
  while ids[dropped + 1] and (dropped < excess or freed < excess_bytes) and freed < MOST_FREED_BYTES do
    dropped = dropped + 1
    local id, status = ids[dropped], statuses[dropped]
    local t = known[status] or decode(id, '', status)
    known[status] = t
    freed = freed + t.size
    if t.state == CANCELLED then
      count((load(id) or t).executor, CANCELLED, -1)
    end
    if t.annexed then
      erase_annexes(id)
    end
  end
  if dropped > 0 then
    call('ZREMRANGEBYRANK', key.history, '0', decimal(dropped - 1))
    call('HDEL', key.tasks, unpack(ids, 1, dropped))
    call('HDEL', key.status, unpack(ids, 1, dropped))
    history_growth = history_growth - freed
  end
  return dropped
end
