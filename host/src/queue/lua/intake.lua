-- Moves members of the producers' set into the state machine, each only if it still has the score that was read
-- and is due. A simple task that the caller's next claim would get is claimed at once, which halves its cost.
-- request: lease_ms; wants, for executors without limits; ids, executors, groups ('' for none), scores and times;
--          by index as text, spare_ids (for a member whose own id may be taken), errors (for one that cannot be
--          decoded), expiring and blobs (for one that has an expiry, or is stored as a blob). The members are in ARGV
--          from `members` on, and their heads from `heads` on.
-- reply:   {how many were moved, the indexes of those that were claimed, whether the wants must be sent as a claim
--          to learn what a call whose reply was lost has claimed, the time}

local function by_index(entries)
  local indexed = {}
  for index, value in pairs(entries) do
    indexed[tonumber(index)] = value
  end
  return indexed
end

local ids, executors, groups, times = request.ids, request.executors, request.groups, request.times
local spare_ids, errors = by_index(request.spare_ids), by_index(request.errors)
local expiring, blobs = by_index(request.expiring), by_index(request.blobs)

local function expect_groups()
  local names = {}
  for i, group in ipairs(groups) do
    if group ~= '' then
      local own = names[executors[i]] or {}
      names[executors[i]], own[#own + 1] = own, group
    end
  end
  for executor, own in pairs(names) do
    expect_lines(executor, own)
  end
end

-- An id that ondue has just made cannot be taken.
local function taken_ids()
  local chosen, taken = {}, {}
  for i in pairs(spare_ids) do
    chosen[#chosen + 1] = ids[i]
  end
  for i, spec in ipairs(values(key.tasks, chosen)) do
    taken[chosen[i]] = spec
  end
  return taken
end

local wants, was_sent_before = {}, false
for i, record in ipairs(earlier_claims(request.wants)) do
  local want = request.wants[i]
  if record then
    was_sent_before = true
  elseif not is_paused(want.executor) then
    want.ids, want.first_waiting = {}, first_score(key['due:' .. want.executor]) or math.huge
    wants[want.executor] = want
  end
end
-- No executor has the empty name, so in `paused` it stands for the intake.
if is_paused('') then
  return reply({ 0, {}, was_sent_before, now })
end

local claimed, specs, statuses = {}, {}, {}

local function claim_at_once(i, head, member)
  local id, executor, group, time = ids[i], executors[i], groups[i], times[i]
  local want = wants[executor]
  if not want or want.most == 0 or expiring[i] or time >= want.first_waiting or wakes[executor] then
    return false
  elseif group ~= '' and not hold_if_vacant(executor, group, want.group_concurrency) then
    return false
  end
  local spec, n = make_spec(time, head, blobs[i] and '' or member), #claimed
  if blobs[i] then
    write('HSET', key.blobs, id, member)
  end
  specs[2 * n + 1], specs[2 * n + 2] = id, spec
  statuses[2 * n + 1], statuses[2 * n + 2] = id, first_status(want, id, spec, group ~= '', blobs[i] and #member or 0)
  claimed[n + 1], want.ids[#want.ids + 1], want.most = i, id, want.most - 1
  return true
end

expect_groups()
local taken, moved, read_scores = taken_ids(), {}, request.scores
local heads, members = request.heads - 1, request.members - 1
for i, score in ipairs(call('ZMSCORE', key.incoming, unpack(ARGV, members + 1, members + #ids))) do
  if score == read_scores[i] and times[i] <= now then
    local id, head, member = ids[i], ARGV[heads + i], ARGV[members + i]
    if errors[i] then
      give_up(decode(id, (store(id, head, member, times[i]))), DEAD, errors[i])
    elseif taken[id] then
      local duplicate = decode(spare_ids[i], (store(spare_ids[i], head, member, times[i])))
      give_up(duplicate, CANCELLED, 'duplicate: the id ' .. id .. ' was taken')
    else
      if not claim_at_once(i, head, member) then
        put(id, head, member, times[i])
      end
      if spare_ids[i] then
        taken[id] = true
      end
    end
    moved[#moved + 1] = member
  end
end

if claimed[1] then
  call('HSET', key.tasks, unpack(specs))
  call('HSET', key.status, unpack(statuses))
  for _, want in pairs(wants) do
    open_claim(want, want.ids)
  end
end
if moved[1] then
  call('ZREM', key.incoming, unpack(moved))
end
-- A resend may come after the lease has been reaped, so it is not told to run anything.
return reply({ #moved, claimed, was_sent_before, now }, { #moved, {}, true, now })
