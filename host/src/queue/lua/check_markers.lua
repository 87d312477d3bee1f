-- Decides which Lilishop tasks may run. It stands alone, in the markers' own slot.
-- KEYS:  the passes, this hour's takers, the last hour's, then each task's marker
-- ARGV:  'consume' or 'keep', how long takers are kept in ms, then each task as a taker: its key (26 bytes) and subject
-- reply: for each task that may not run, its index and the taker of its marker, or ''
--
-- A task that takes its marker gets a pass, which lets it run after a crash however long, until its first attempt is
-- recorded. The record of takers only explains to other tasks where their marker went.

local passes, takers, older_takers, consume = KEYS[1], KEYS[2], KEYS[3], ARGV[1] == 'consume'
local refusals, taken, markers, new_passes, new_takers = {}, {}, {}, {}, {}

for i, exists in ipairs(redis.call('MGET', unpack(KEYS, 4))) do
  local marker, taker = KEYS[i + 3], ARGV[i + 2]
  local task = string.sub(taker, 1, 26)
  if exists and consume and not taken[marker] then
    local n = #markers + 1
    taken[marker], markers[n], new_passes[n] = taker, marker, task
    new_takers[2 * n - 1], new_takers[2 * n] = marker, taker
  elseif (consume or not exists) and redis.call('SISMEMBER', passes, task) == 0 then
    local winner = taken[marker] or redis.call('HGET', takers, marker) or redis.call('HGET', older_takers, marker)
    refusals[#refusals + 1], refusals[#refusals + 2] = i, winner or ''
  end
end

if markers[1] then
  -- The first write is a DEL, which lets the script through at maxmemory.
  redis.call('DEL', unpack(markers))
  redis.call('SADD', passes, unpack(new_passes))
  redis.call('HSET', takers, unpack(new_takers))
  redis.call('PEXPIRE', takers, ARGV[2])
end
return refusals
