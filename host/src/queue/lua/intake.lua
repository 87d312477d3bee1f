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
local taken = {}
for i, spec in ipairs(values(key.tasks, ids)) do
  taken[ids[i]] = spec
end
local has_errors = next(request.errors)

-- Keeps a member that must not run. Returns whether it could.
local function keep_unrun(i, head, member, error)
  local id, state, reason = ids[i], DEAD, error
  if taken[id] then
    id, state, reason = request.spare_ids[tostring(i)], CANCELLED, 'duplicate: the id ' .. id .. ' was taken'
    -- With no free id, this call is a resend and a producer has added the member again. The next will take it.
    if not id or call('HEXISTS', key.tasks, id) == 1 then
      return false
    end
  end
  give_up(decode(id, (store(id, head, member, request.times[i]))), state, reason)
  return true
end

local moved = {}
for i, score in ipairs(scores) do
  if score == request.scores[i] and request.times[i] <= now then
    local head, member = ARGV[request.heads + i - 1], ARGV[request.members + i - 1]
    local error = has_errors and request.errors[tostring(i)]
    if not error and not taken[ids[i]] then
      put(ids[i], head, member, request.times[i])
      taken[ids[i]], moved[#moved + 1] = true, member
    elseif keep_unrun(i, head, member, error) then
      moved[#moved + 1] = member
    end
  end
end
if moved[1] then
  call('ZREM', key.incoming, unpack(moved))
end
return reply(#moved)
