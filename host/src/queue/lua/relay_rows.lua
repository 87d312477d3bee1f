-- Applies rows of the outbox in their order, and remembers their keys.
--
-- The relay has itself left out the rows that are remembered. That is sound only if it knows of all of them, so it must
-- hold the lease, and its count of applied rows must be Redis's. A call that comes twice, or late, fails that check.
--
-- request: token; applied, that count; offset, to store for the next relay; row_keys, an index in ARGV; chunk_rows and
--          chunks_kept; adds, as modules/adding.lua takes them; searched, whether `members` below is complete; and
--          others, each with `after`, the number of adds before it, and an id. One of those is
--            a bad row:  error, due, and header and text in ARGV
--            a change:   `at` unless it is a cancel; members, as `changes.member` takes them; follows_add
-- answer:  {'applied', what came of each row}, {'search', the ids that may be members'}, {'stale'} or {'paused'}

local adding = require('adding')
local call = require('call')
local changes = require('changes')
local finished_ids = require('finished_ids')
local holds = require('holds')
local keys = require('keys')
local record = require('record')
local store = require('store')
local tasks = require('tasks')

local OUTBOX, ROWS = keys.fixed('outbox'), keys.fixed('outbox-rows')

local KEY_BYTES = 16
local ADDED = { replaced = true, deferred = true }

-- A hash field for each row would cost four times the memory, and a good part of the time that a row takes.
local function remember(request)
  local row_keys, chunk_bytes = ARGV[request.row_keys], request.chunk_rows * KEY_BYTES
  local chunk = math.floor(request.applied / request.chunk_rows)
  local bytes = (store.call('HGET', ROWS, store.decimal(chunk)) or '') .. row_keys
  for at = 1, #bytes, chunk_bytes do
    store.write('HSET', ROWS, store.decimal(chunk), string.sub(bytes, at, at + chunk_bytes - 1))
    store.write('HDEL', ROWS, store.decimal(chunk - request.chunks_kept))
    chunk = chunk + 1
  end
  store.write('HSET', OUTBOX, 'applied', store.decimal(request.applied + #row_keys / KEY_BYTES))
  store.write('HSET', OUTBOX, 'offset', request.offset)
end

local function is_dropped(id)
  return finished_ids.find({ id })[id] ~= nil
end

local function reject(row)
  if record.load(row.id) or is_dropped(row.id) then
    return 'exists'
  end
  tasks.reject(row.id, ARGV[row.header], ARGV[row.text], row.due, 'dead', row.error)
  return 'dead'
end

local function change(row)
  local task, done = record.load(row.id), row.at and 'moved' or 'cancelled'
  if task then
    return (row.at and changes.move or changes.cancel)(task, row) and done or 'too_late'
  elseif is_dropped(row.id) then
    return 'too_late'
  end
  local outcome = 'unknown_id'
  for _, member in ipairs(row.members) do
    outcome = changes.member(member) and done or outcome
  end
  return outcome
end

-- Asks for the keys of the tasks that will be changed, and returns the ids that only a member can have.
local function prepare_changes(rows)
  local ids, unknown = {}, {}
  for i, row in ipairs(rows) do
    ids[i] = row.id
  end
  local stored = record.load_to_change(ids)
  for i, row in ipairs(rows) do
    if not (stored[i] or row.error or row.follows_add or is_dropped(row.id)) then
      unknown[#unknown + 1] = row.id
    end
  end
  return unknown
end

return call.run(function(request)
  local token, applied = unpack(store.values(OUTBOX, { 'token', 'applied' }))
  if token ~= request.token or (tonumber(applied) or 0) ~= request.applied then
    return { 'stale', {} }
  elseif ARGV[request.row_keys] == '' then
    return { 'applied', {} }
  elseif holds.is_held(holds.INTAKE) then
    return { 'paused', {} }
  end

  local add, unknown = adding.prepare(request.adds), prepare_changes(request.others)
  if keys.missing() then
    return
  elseif unknown[1] and not request.searched and store.call('EXISTS', keys.incoming) == 1 then
    return { 'search', unknown }
  end

  -- By id. A member that is cancelled becomes a stored task.
  local outcomes, changed, added = {}, {}, 0
  local function add_up_to(last)
    for i = added + 1, last do
      local outcome = add(i, changed[request.adds.ids[i]])
      outcomes[#outcomes + 1] = (not outcome or ADDED[outcome]) and 'added' or 'exists'
    end
    added = last
  end
  for _, row in ipairs(request.others) do
    add_up_to(row.after)
    outcomes[#outcomes + 1], changed[row.id] = (row.error and reject or change)(row), true
  end
  add_up_to(#request.adds.ids)
  remember(request)
  return { 'applied', outcomes }
end)
