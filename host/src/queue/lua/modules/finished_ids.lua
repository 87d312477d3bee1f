-- The ids that stay taken after the history has dropped their tasks.
--
-- A hash field for each id would cost Redis over 60 bytes. So an id is a 19-byte entry, and about 16 entries share a
-- field, which is called a bucket. An entry is 12 bytes of the id's SHA-1, the time when its task finished, and
-- whether it was cancelled. The number of buckets follows the number of ids by linear hashing: one bucket is split or
-- merged at a time, so no call has to move them all.

local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local store = require('store')

local FINISHED_IDS = keys.fixed('finished-ids')

local HASH_BYTES, ENTRY_BYTES = 12, 19
-- Redis spends about 80 bytes on a bucket. Between these loads, that adds 5 to 10 bytes to each id.
local FULLEST, EMPTIEST = 16, 8
-- About 1,000 entries, which take a millisecond to look through.
local BUCKETS_IN_A_SWEEP = 64
-- The sweep visits every bucket this often in the time that ids are remembered, so they stay an eighth longer at most.
local PASSES = 8

local finished_ids = {}

-- The buckets that this call has read, by number, and which of them it has changed.
local loaded, changed = {}, {}

local function bucket_count()
  return meta.get('id_buckets') or 1
end

-- The least power of two that is not below `count`.
local function span(count)
  return 2 ^ select(2, math.frexp(count - 1))
end

local function bucket_of(entry, count)
  local number = struct.unpack('>I6', entry) % span(count)
  return number < count and number or number - span(count) / 2
end

local function fetch(numbers)
  local wanted, fields = {}, {}
  for _, number in ipairs(numbers) do
    if not loaded[number] then
      wanted[#wanted + 1], fields[#fields + 1] = number, store.decimal(number)
    end
  end
  for i, bucket in ipairs(store.values(FINISHED_IDS, fields)) do
    loaded[wanted[i]] = bucket or ''
  end
end

local function put(number, bucket)
  loaded[number], changed[number] = bucket, true
end

store.before_flush(function()
  for number in pairs(changed) do
    if loaded[number] == '' then
      store.write('HDEL', FINISHED_IDS, store.decimal(number))
    else
      store.write('HSET', FINISHED_IDS, store.decimal(number), loaded[number])
    end
  end
end)

-- Returns each id's hash and bucket number, with those buckets loaded.
local function locate(ids)
  local hashes, numbers, count = {}, {}, bucket_count()
  for i, id in ipairs(ids) do
    local hex = redis.sha1hex(id)
    hashes[i] = struct.pack('>I6I6', tonumber(string.sub(hex, 1, 12), 16), tonumber(string.sub(hex, 13, 24), 16))
    numbers[i] = bucket_of(hashes[i], count)
  end
  fetch(numbers)
  return hashes, numbers
end

-- Takes the entries that fit `is_leaving` out of a bucket, and returns them.
local function extract(number, is_leaving)
  local bucket, staying, leaving = loaded[number], {}, {}
  for at = 1, #bucket - ENTRY_BYTES + 1, ENTRY_BYTES do
    local entry = string.sub(bucket, at, at + ENTRY_BYTES - 1)
    table.insert(is_leaving(entry) and leaving or staying, entry)
  end
  if leaving[1] then
    put(number, table.concat(staying))
  end
  return leaving
end

local function split()
  local new = bucket_count()
  local old = new - span(new + 1) / 2
  fetch({ old })
  put(new, table.concat(extract(old, function(entry)
    return bucket_of(entry, new + 1) == new
  end)))
  meta.set('id_buckets', new + 1)
end

local function merge()
  local last = bucket_count() - 1
  local other = last - span(last + 1) / 2
  fetch({ last, other })
  put(other, loaded[other] .. loaded[last])
  put(last, '')
  meta.set('id_buckets', last > 1 and last or nil)
end

local function id_count()
  return meta.get('id_count') or 0
end

-- `statuses` has each task's status. No id may be remembered already.
function finished_ids.remember(ids, statuses)
  meta.add('id_count', #ids)
  while id_count() > bucket_count() * FULLEST do
    split()
  end
  local hashes, numbers = locate(ids)
  for i, fields in ipairs(statuses) do
    local ending = struct.pack('>I6B', fields.finished, fields.state == 'cancelled' and 1 or 0)
    put(numbers[i], loaded[numbers[i]] .. hashes[i] .. ending)
  end
end

-- By id, for those that are remembered: {state, finished}.
function finished_ids.find(ids)
  local found = {}
  if id_count() > 0 then
    local hashes, numbers = locate(ids)
    for i, id in ipairs(ids) do
      local at = string.find(loaded[numbers[i]], hashes[i], 1, true)
      if at then
        local finished, is_cancelled = struct.unpack('>I6B', loaded[numbers[i]], at + HASH_BYTES)
        found[id] = { state = is_cancelled == 1 and 'cancelled' or 'done', finished = finished }
      end
    end
  end
  return found
end

function finished_ids.forget(id)
  if id_count() > 0 then
    local hashes, numbers = locate({ id })
    meta.add('id_count', -#extract(numbers[1], function(entry)
      return string.sub(entry, 1, HASH_BYTES) == hashes[1]
    end))
  end
end

-- One step of dropping the ids whose time is over. Returns whether the next step is due too.
function finished_ids.sweep()
  local life, count = meta.get('remember_ms'), bucket_count()
  if not life or (id_count() == 0 and count == 1) then
    meta.set('id_sweep_at', nil)
    meta.set('id_sweep_from', nil)
    return false
  end
  local pass_ms, swept_at = math.max(life / PASSES, 100), meta.get('id_sweep_at') or 0
  -- A time that is further off than a whole pass was set under a longer `life`.
  if swept_at > now and swept_at <= now + pass_ms then
    return false
  end

  local first, numbers = meta.get('id_sweep_from') or 0, {}
  for i = 1, math.min(count, BUCKETS_IN_A_SWEEP) do
    numbers[i] = (first + i - 1) % count
  end
  fetch(numbers)
  for _, number in ipairs(numbers) do
    meta.add('id_count', -#extract(number, function(entry)
      return struct.unpack('>I6', entry, HASH_BYTES + 1) + life < now
    end))
  end
  for _ = 1, BUCKETS_IN_A_SWEEP do
    if bucket_count() > 1 and id_count() < bucket_count() * EMPTIEST then
      merge()
    end
  end

  -- Daemons sweep twice a second, so the steps of the last second may still be made up for.
  local next_at = math.max(math.min(swept_at, now), now - 1000) + math.ceil(pass_ms * #numbers / count)
  meta.set('id_sweep_at', next_at)
  meta.set('id_sweep_from', (first + #numbers) % count)
  return next_at <= now
end

return finished_ids
