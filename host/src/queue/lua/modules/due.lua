-- Each executor's due set, which holds the tasks that a claim may take once their time comes; and `heads`, which has
-- each executor's earliest such time, for daemons to watch.

local call = require('call')
local envelope = require('input').envelope
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local HEADS = keys.fixed('heads')

local due = { heads = HEADS }

-- By executor: what this call has changed in its due set.
--   ids, times, first   the entries that it has added and not yet written, from the index `first` on
--   is_sorted           whether those were added in the order of their times
--   earliest            the earliest time that it has added
--   has_shrunk          whether it has removed an entry
local changes = {}

local function change_of(executor)
  local change = changes[executor]
  if not change then
    change = { key = keys.named('due:' .. executor), ids = {}, times = {}, first = 1, is_sorted = true }
    changes[executor] = change
  end
  return change
end

-- Writes the added entries, and returns the key.
local function written(change)
  local key, ids, times, time, score = change.key, change.ids, change.times, nil, nil
  for i = change.first, #ids do
    if times[i] ~= time then
      time, score = times[i], store.decimal(times[i])
    end
    store.write('ZADD', key, score, ids[i])
  end
  change.first, change.is_sorted = #ids + 1, true
  return key
end

function due.add(executor, id, time)
  local change = changes[executor] or change_of(executor)
  local n = #change.ids
  if n >= change.first and time < change.times[n] then
    change.is_sorted = false
  end
  change.ids[n + 1], change.times[n + 1] = id, time
  if time < (change.earliest or math.huge) then
    change.earliest = time
  end
end

function due.remove(executor, id)
  local change = change_of(executor)
  store.write('ZREM', written(change), id)
  change.has_shrunk = true
end

-- Returns the first ids whose time has come, and a function that removes the first so many of them.
function due.peek(executor, most)
  local change = change_of(executor)
  local first = change.first
  local last = math.min(#change.ids, first + most - 1)
  -- Entries that this call has added, and that come before all the stored ones, need never be written.
  if last >= first and change.is_sorted and change.times[last] <= now
    and change.times[last] < (store.first_score(change.key) or math.huge)
    and (last - first + 1 == most or not store.up_to(change.key, now, 1)[1])
  then
    return { unpack(change.ids, first, last) }, function(count)
      change.first = first + count
    end
  end
  return store.up_to(written(change), now, most), function(count)
    store.call('ZREMRANGEBYRANK', change.key, '0', store.decimal(count - 1))
  end
end

-- Brings the executor's entry in `heads` up to date. Returns its earliest time, if it has a task.
function due.publish_head(executor)
  local head = store.first_score(written(change_of(executor)))
  changes[executor] = nil
  if not head then
    store.write('ZREM', HEADS, executor)
  elseif head > now or (tonumber(store.call('ZSCORE', HEADS, executor)) or math.huge) > now then
    -- A time that is past stays as it is, so that draining a backlog does not wake every daemon at each claim.
    store.write('ZADD', HEADS, store.decimal(head), executor)
  end
  return head
end

store.before_flush(function()
  for executor, change in pairs(changes) do
    if change.earliest and envelope.events then
      table.insert(call.events.due, { executor, change.earliest })
    end
    if change.has_shrunk then
      due.publish_head(executor)
    elseif change.earliest then
      written(change)
      store.call('ZADD', HEADS, 'LT', store.decimal(change.earliest), executor)
    end
  end
end)

return due
