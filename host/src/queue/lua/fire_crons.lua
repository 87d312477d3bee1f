-- Makes tasks of a batch of crons' occurrences, and sets their next times. It leaves out a cron that has changed since
-- it was read, which is also how only one of several daemons fires it.
-- request: read_ms, when they were read; crons, each:
--            name, definition and time, as they were read, and payload: all as indexes in ARGV
--            occurrences, each {id, header, at}, and their executor
--            repeats, whether one that has run runs again when the clock passes its time again
--            skipped, how many occurrences the policy left out; next, left out if it never recurs
-- answer:  for each cron 'fired', 'changed', or 'blocked' if its executor's due set is not a sorted set

local call = require('call')
local finished_ids = require('finished_ids')
local keys = require('keys')
local meta = require('meta')
local now = require('clock').now
local record = require('record')
local store = require('store')
local tasks = require('tasks')

local CRONS, TIMES, STAMPS = keys.fixed('crons'), keys.fixed('cron-times'), keys.fixed('cron-stamps')
local SKIPS = keys.fixed('cron-skips')

-- Returns the time up to which the clock may be passing through times for which crons have fired before.
local function note_clock()
  local last = meta.get('crons_fired_ms') or now
  if last > now then
    meta.set('crons_repeat_until_ms', math.max(last, meta.get('crons_repeat_until_ms') or 0))
  end
  meta.set('crons_fired_ms', now)
  return meta.get('crons_repeat_until_ms') or 0
end

local due_set_types = {}

-- A write to a key of another type would fail at the end of the call, and leave the whole batch half done.
local function takes_tasks(executor)
  due_set_types[executor] = due_set_types[executor] or store.call('TYPE', keys.named('due:' .. executor)).ok
  return due_set_types[executor] == 'zset' or due_set_types[executor] == 'none'
end

-- The first of `<id>:2`, `<id>:3` and so on that is free.
local function numbered(id)
  local number = 1
  repeat
    number = number + 1
    local other = id .. ':' .. number
  until store.call('HEXISTS', record.specs, other) == 0 and not finished_ids.find({ other })[other]
  return id .. ':' .. number
end

local function schedule(occurrences, repeats_until)
  local ids = {}
  for i, occurrence in ipairs(occurrences) do
    ids[i] = occurrence.id
  end
  local dropped = finished_ids.find(ids)
  for i, spec in ipairs(store.values(record.specs, ids)) do
    local occurrence, is_taken = occurrences[i], spec or dropped[ids[i]]
    -- A task with this id is this very occurrence. Either the clock has gone back, or the cron was given a new
    -- definition just as the old one fired.
    if not is_taken or (occurrence.repeats and occurrence.at <= repeats_until) then
      local id, header = ids[i], ARGV[occurrence.header]
      if is_taken then
        id, header = numbered(id), record.with_own_key(header)
      end
      tasks.schedule(id, header, occurrence.payload, occurrence.at)
    end
  end
end

return call.run(function(request)
  local names, outcomes, occurrences = {}, {}, {}
  for i, cron in ipairs(request.crons) do
    names[i] = ARGV[cron.name]
  end
  local definitions, skips = store.values(CRONS, names), store.values(SKIPS, names)
  local times = store.call('ZMSCORE', TIMES, unpack(names))

  for i, cron in ipairs(request.crons) do
    -- If it was read in the future, the clock has gone back since.
    if request.read_ms > now or definitions[i] ~= ARGV[cron.definition] or (times[i] or '') ~= ARGV[cron.time] then
      outcomes[i] = 'changed'
    elseif cron.occurrences[1] and not takes_tasks(cron.executor) then
      outcomes[i] = 'blocked'
    else
      outcomes[i] = 'fired'
      for _, occurrence in ipairs(cron.occurrences) do
        occurrence.payload, occurrence.repeats = ARGV[cron.payload], cron.repeats
        occurrences[#occurrences + 1] = occurrence
      end
      if cron.next then
        store.write('ZADD', TIMES, store.decimal(cron.next), names[i])
      else
        store.write('ZREM', TIMES, names[i])
      end
      store.write('ZADD', STAMPS, store.decimal(now), names[i])
      if cron.skipped > 0 then
        store.write('HSET', SKIPS, names[i], store.decimal((tonumber(skips[i]) or 0) + cron.skipped))
      end
    end
  end
  schedule(occurrences, note_clock())
  return outcomes
end)
