-- Moves members of the producers' set into the state machine, each only if it still has the score that was read
-- and is due.
-- request: members, each {id, head, payload (the member), score, at, spare_id (for a duplicate), error}
-- reply:   how many were moved

if intake_is_paused() then
  return reply(0)
end

local ids, members = {}, {}
for i, member in ipairs(request.members) do
  ids[i], members[i] = member.id, ARGV[member.payload]
end
local scores, taken = call('ZMSCORE', key.incoming, unpack(members)), values(key.tasks, ids)

local moved, seen = 0, {}
for i, member in ipairs(request.members) do
  if tonumber(scores[i]) == tonumber(member.score) and member.at <= now then
    local duplicate = taken[i] or seen[member.id]
    local id = duplicate and member.spare_id or member.id
    -- Both ids are taken only if this call is a resend and a producer has added the member again.
    if not duplicate or call('HEXISTS', key.tasks, id) == 0 then
      local t = draft(id, ARGV[member.head], members[i], member.at)
      write('ZREM', key.incoming, members[i])
      store(t)
      if member.error then
        give_up(t, DEAD, member.error)
      elseif duplicate then
        give_up(t, CANCELLED, 'duplicate: the id ' .. member.id .. ' was taken')
      else
        enqueue(t)
      end
      seen[id], moved = true, moved + 1
    end
  end
end
return reply(moved)
