-- Moves members of the producers' set into the state machine, each only if it still has the score that was read
-- and is due.
-- request: ids, scores and times; groups, the names of each executor's groups among them; spare_ids (for a member
--          whose own id may be taken) and errors (for one that cannot be decoded), by index as text. The members
--          are in ARGV from `members` on, and their heads from `heads` on.
-- reply:   how many were moved

-- No executor has the empty name, so in `paused` it stands for the intake.
if call('SISMEMBER', key.paused, '') == 1 then
  return reply(0)
end

local ids = request.ids
local scores = call('ZMSCORE', key.incoming, unpack(ARGV, request.members, request.members + #ids - 1))
for executor, names in pairs(request.groups) do
  expect_lines(executor, names)
end

-- An id that ondue has just made cannot be taken.
local spare_ids, errors, chosen, taken = {}, {}, {}, {}
for index, id in pairs(request.spare_ids) do
  spare_ids[tonumber(index)], chosen[#chosen + 1] = id, ids[tonumber(index)]
end
for index, error in pairs(request.errors) do
  errors[tonumber(index)] = error
end
for i, spec in ipairs(values(key.tasks, chosen)) do
  taken[chosen[i]] = spec
end

local moved, read_scores, times = {}, request.scores, request.times
local heads, members = request.heads - 1, request.members - 1
for i, score in ipairs(scores) do
  if score == read_scores[i] and times[i] <= now then
    local id, head, member = ids[i], ARGV[heads + i], ARGV[members + i]
    if errors[i] then
      give_up(decode(id, (store(id, head, member, times[i]))), DEAD, errors[i])
    elseif taken[id] then
      local duplicate = decode(spare_ids[i], (store(spare_ids[i], head, member, times[i])))
      give_up(duplicate, CANCELLED, 'duplicate: the id ' .. id .. ' was taken')
    else
      put(id, head, member, times[i])
      taken[id] = spare_ids[i]
    end
    moved[#moved + 1] = member
  end
end
if moved[1] then
  call('ZREM', key.incoming, unpack(moved))
end
return reply(#moved)
