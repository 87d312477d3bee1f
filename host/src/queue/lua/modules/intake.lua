-- Turning members of the producers' set into scheduled tasks, each only if it is due and its score is as it was read.
--
-- The request is in columns: ids, scores and times; groups, by executor; and by index as text, spare_ids (for a member
-- whose own id may be taken) and errors (for one that cannot be decoded). The members are in ARGV from `members` on,
-- and their headers from `headers` on.

local finished_ids = require('finished_ids')
local holds = require('holds')
local keys = require('keys')
local lines = require('lines')
local now = require('clock').now
local record = require('record')
local store = require('store')
local tasks = require('tasks')

local intake = {}

local function by_index(entries)
  local indexed = {}
  for index, value in pairs(entries) do
    indexed[tonumber(index)] = value
  end
  return indexed
end

-- An id that ondue has just made cannot be taken.
local function taken_ids(ids, spare_ids)
  local chosen = {}
  for i in pairs(spare_ids) do
    chosen[#chosen + 1] = ids[i]
  end
  local taken = finished_ids.find(chosen)
  for i, spec in ipairs(store.values(record.specs, chosen)) do
    taken[chosen[i]] = taken[chosen[i]] or spec
  end
  return taken
end

function intake.take(request)
  if holds.is_held(holds.INTAKE) then
    return
  end
  local ids, times, scores = request.ids, request.times, request.scores
  local spare_ids, errors = by_index(request.spare_ids), by_index(request.errors)
  local headers, members = request.headers - 1, request.members - 1
  local taken, moved = taken_ids(ids, spare_ids), {}
  for executor, groups in pairs(request.groups) do
    lines.prefetch(executor, groups)
  end

  for i, score in ipairs(store.call('ZMSCORE', keys.incoming, unpack(ARGV, members + 1, members + #ids))) do
    if score == scores[i] and times[i] <= now then
      local id, header, member = ids[i], ARGV[headers + i], ARGV[members + i]
      if taken[id] and errors[i] then
        tasks.reject(spare_ids[i], header, member, times[i], 'dead', errors[i] .. '; its id ' .. id .. ' was taken')
      elseif taken[id] then
        tasks.reject(spare_ids[i], header, member, times[i], 'cancelled', 'duplicate: the id ' .. id .. ' was taken')
      else
        if errors[i] then
          tasks.reject(id, header, member, times[i], 'dead', errors[i])
        else
          tasks.schedule(id, header, member, times[i])
        end
        if spare_ids[i] then
          taken[id] = true
        end
      end
      moved[#moved + 1] = member
    end
  end
  if moved[1] then
    store.call('ZREM', keys.incoming, unpack(moved))
  end
end

return intake
