-- Decides which Lilishop tasks may run. It stands alone, in the markers' own slot.
-- KEYS:  the passes; then for each task its marker and the marker's receipt
-- ARGV:  'consume' or 'keep'; a receipt's life in ms; then for each task its key and its subject
-- reply: for each task 'run', 'missing', or the receipt of the task that took the marker: its key, then its subject
--
-- A task that takes its marker gets a pass, which lets it run after a crash however long, until its first attempt
-- is recorded. The receipt only explains to other tasks where the marker went.

local passes, consume, life = KEYS[1], ARGV[1] == 'consume', ARGV[2]
local verdicts, new_passes = {}, {}

for i = 1, (#KEYS - 1) / 2 do
  local marker, receipt, task, subject = KEYS[2 * i], KEYS[2 * i + 1], ARGV[2 * i + 1], ARGV[2 * i + 2]
  verdicts[i] = 'run'
  -- The first write is a DEL, which lets the script through at maxmemory.
  if consume and redis.call('DEL', marker) == 1 then
    redis.call('SET', receipt, task .. subject, 'PX', life)
    new_passes[#new_passes + 1], new_passes[#new_passes + 2] = task, ''
  elseif redis.call('EXISTS', marker) == 0 and redis.call('HEXISTS', passes, task) == 0 then
    verdicts[i] = redis.call('GET', receipt) or 'missing'
  end
end
if new_passes[1] then
  redis.call('HSET', passes, unpack(new_passes))
end
return verdicts
