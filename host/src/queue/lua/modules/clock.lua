-- Redis's time, read once for the whole call, in milliseconds since the Unix epoch.

local time = redis.call('TIME')
local clock = { now = time[1] * 1000 + math.floor(time[2] / 1000) }

-- A delay counts from the end of this millisecond, so that it is never short.
function clock.after(delay)
  return delay > 0 and clock.now + 1 + delay or clock.now
end

-- `when` has either `at` or `delay`.
function clock.due_time(when)
  return when.at or clock.after(when.delay)
end

return clock
