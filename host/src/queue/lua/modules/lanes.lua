-- Lanes: the lines in which ondue itself puts tasks that must run only a few at a time. A task holds its lane for one
-- attempt. A lane's name is not UTF-8, so it is no group's name.

local lanes = {}

local SUSPECTS, CONFLICTS = '\255suspects', '\255conflicts'

-- A task that has lost this many leases may be what kills its daemons. It then runs with few others, so that the
-- innocent tasks which died with it finish before they reach the limit of five.
local SUSPECT_AFTER_LOST_LEASES = 3
local SUSPECTS_AT_ONCE = 4

-- The lane for a task's next attempt, unless the last one lost a conflict.
function lanes.usual(fields)
  return fields.lost >= SUSPECT_AFTER_LOST_LEASES and SUSPECTS or nil
end

-- The lane of the tasks that lost a conflict on this state key.
function lanes.for_key(name)
  return CONFLICTS .. name
end

function lanes.is_for_a_key(lane)
  return lane ~= nil and lane ~= SUSPECTS
end

function lanes.width(lane)
  return lane == SUSPECTS and SUSPECTS_AT_ONCE or 1
end

return lanes
