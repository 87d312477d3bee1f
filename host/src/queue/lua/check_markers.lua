-- Decides which Lilishop tasks may run. It stands alone, in the markers' own slot.
-- KEYS:  the passes, this hour's receipts, the last hour's, then each task's marker
-- ARGV:  'consume' or 'keep', the receipts' life in ms, then each task's receipt: its key of 26 bytes and its subject
-- reply: for each task that may not run, its index and the receipt of the task that took its marker, or ''
--
-- A task that takes its marker gets a pass, which lets it run after a crash however long, until its first attempt
-- is recorded. The receipt only explains to other tasks where the marker went.

local passes, receipts, older_receipts, consume = KEYS[1], KEYS[2], KEYS[3], ARGV[1] == 'consume'
local refusals, taken, markers, new_passes, new_receipts = {}, {}, {}, {}, {}

for i, exists in ipairs(redis.call('MGET', unpack(KEYS, 4))) do
  local marker, receipt = KEYS[i + 3], ARGV[i + 2]
  local task = string.sub(receipt, 1, 26)
  if exists and consume and not taken[marker] then
    local n = #markers + 1
    taken[marker], markers[n], new_passes[n] = receipt, marker, task
    new_receipts[2 * n - 1], new_receipts[2 * n] = marker, receipt
  elseif (consume or not exists) and redis.call('SISMEMBER', passes, task) == 0 then
    local winner = taken[marker] or redis.call('HGET', receipts, marker) or redis.call('HGET', older_receipts, marker)
    refusals[#refusals + 1], refusals[#refusals + 2] = i, winner or ''
  end
end

if markers[1] then
  -- The first write is a DEL, which lets the script through at maxmemory.
  redis.call('DEL', unpack(markers))
  redis.call('SADD', passes, unpack(new_passes))
  redis.call('HSET', receipts, unpack(new_receipts))
  redis.call('PEXPIRE', receipts, ARGV[2])
end
return refusals
