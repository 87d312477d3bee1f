-- Each executor's due set, which holds the tasks that a claim may take once their time comes; and `heads`, which has
-- each executor's earliest such time, for daemons to watch.

local call = require('call')
local envelope = require('input').envelope
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local HEADS = keys.fixed('heads')

local due = { heads = HEADS }

-- By executor: its key, the earliest time that this call added, and whether this call removed a task.
local key_of, earliest, has_shrunk = {}, {}, {}

local function key(executor)
  key_of[executor] = key_of[executor] or keys.named('due:' .. executor)
  return key_of[executor]
end

function due.add(executor, id, time)
  store.write('ZADD', key_of[executor] or key(executor), store.decimal(time), id)
  if time < (earliest[executor] or math.huge) then
    earliest[executor] = time
  end
end

function due.remove(executor, id)
  store.write('ZREM', key(executor), id)
  has_shrunk[executor] = true
end

-- The first ids whose time has come.
function due.peek(executor, most)
  return store.up_to(key(executor), now, most)
end

function due.remove_first(executor, count)
  store.call('ZREMRANGEBYRANK', key(executor), '0', store.decimal(count - 1))
end

-- Brings the executor's entry in `heads` up to date. Returns its earliest time, if it has a task.
function due.publish_head(executor)
  local head = store.first_score(key(executor))
  earliest[executor], has_shrunk[executor] = nil, nil
  if not head then
    store.write('ZREM', HEADS, executor)
  elseif head > now or (tonumber(store.call('ZSCORE', HEADS, executor)) or math.huge) > now then
    -- A time that is past stays as it is, so that draining a backlog does not wake every daemon at each claim.
    store.write('ZADD', HEADS, store.decimal(head), executor)
  end
  return head
end

store.before_flush(function()
  for executor, time in pairs(earliest) do
    store.call('ZADD', HEADS, 'LT', store.decimal(time), executor)
    if envelope.events then
      table.insert(call.events.due, { executor, time })
    end
  end
  for executor in pairs(has_shrunk) do
    due.publish_head(executor)
  end
end)

return due
