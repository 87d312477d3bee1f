-- Reads the due members of the producers' set, in its two ranges of scores: seconds and milliseconds.
-- request: millis_from (the lowest score that means milliseconds), horizon_ms
-- reply:   for each range {{member, score, member, score, ...}, whether it was cut short, the next score
--          within the horizon or ''}

local function read(from, to, horizon)
  -- A member's size is unknown until it is read, so the steps start small.
  local found, bytes, step = {}, 0, 4
  while #found / 2 < envelope.batch_tasks do
    local page = call('ZRANGEBYSCORE', key.incoming, from, horizon, 'WITHSCORES', 'LIMIT', #found / 2, step)
    local all_due = page[1] and tonumber(page[#page]) <= tonumber(to)
    for i = 1, #page, 2 do
      if not all_due and tonumber(page[i + 1]) > tonumber(to) then
        return { found, false, page[i + 1] }
      end
      local n = #found
      found[n + 1], found[n + 2] = page[i], page[i + 1]
      bytes = bytes + #page[i]
      if bytes >= envelope.batch_bytes then
        return { found, true, '' }
      end
    end
    if #page / 2 < step then
      return { found, false, '' }
    end
    step = math.min(#found / 2, 32)
  end
  return { found, true, '' }
end

local function seconds(ms)
  return string.format('%d.%03d', math.floor(ms / 1000), ms % 1000)
end

if intake_is_paused() then
  return reply({})
end
local horizon = now + request.horizon_ms
return reply({
  read('-inf', seconds(now), seconds(horizon)),
  read(decimal(request.millis_from), decimal(now), decimal(horizon)),
})
