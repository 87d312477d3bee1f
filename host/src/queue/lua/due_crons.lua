-- Notes that a daemon serves the queue, and reads one batch of the crons that it must deal with.
--
-- Those are the crons that are due, soonest first. But if Redis's clock has gone back, they are first the crons whose
-- next time was worked out at a time that is now in the future.
-- request: uptime, the caller's {since_ms, until_ms}; offset, how many due crons to pass over; step_ms, the least
--          change of the clock that counts as a step
-- answer:  now_ms; uptimes, of all daemons; crons, each {name, definition, time (its score as text, or ''), set_ms
--          (only after a step back)}; has_more; next_ms, the first time that is not yet due

local call = require('call')
local envelope = require('input').envelope
local keys = require('keys')
local now = require('clock').now
local store = require('store')

local CRONS, TIMES, STAMPS = keys.fixed('crons'), keys.fixed('cron-times'), keys.fixed('cron-stamps')
local UPTIMES = keys.fixed('uptimes')

-- An uptime matters only until the crons have caught up with it. This many outlast a daemon that keeps crashing.
local MOST_UPTIMES = 64

-- Joins the caller's uptime with those that it overlaps. What lies in the future is from before a step back.
local function note_uptime(own)
  local all, joined = { own }, {}
  for _, uptime in ipairs(store.unpack(store.call('GET', UPTIMES)) or {}) do
    if type(uptime) == 'table' and type(uptime.since_ms) == 'number' and type(uptime.until_ms) == 'number' then
      all[#all + 1] = uptime
    end
  end
  table.sort(all, function(a, b)
    return a.since_ms < b.since_ms
  end)
  for _, uptime in ipairs(all) do
    local last, until_ms = joined[#joined], math.min(uptime.until_ms, now)
    if last and uptime.since_ms <= last.until_ms then
      last.until_ms = math.max(last.until_ms, until_ms)
    elseif uptime.since_ms <= until_ms then
      joined[#joined + 1] = { since_ms = uptime.since_ms, until_ms = until_ms }
    end
  end
  joined = { unpack(joined, math.max(1, #joined - MOST_UPTIMES + 1)) }
  store.call('SET', UPTIMES, cmsgpack.pack(joined))
  return joined
end

local function by_score(key, min, max, offset, most)
  return store.call('ZRANGEBYSCORE', key, min, max, 'WITHSCORES', 'LIMIT', store.decimal(offset), store.decimal(most))
end

return call.run(function(request)
  local answer = { now_ms = now, uptimes = {}, crons = {}, has_more = false }
  if store.call('EXISTS', TIMES, STAMPS) == 0 then
    return answer
  end
  answer.uptimes = note_uptime(request.uptime)
  local next_ms = tonumber(by_score(TIMES, '(' .. store.decimal(now), '(1e14', 0, 1)[2])
  answer.next_ms = next_ms and math.ceil(next_ms)

  local found = by_score(STAMPS, store.decimal(now + request.step_ms), '(1e14', 0, envelope.batch_tasks)
  local has_gone_back = found[1] ~= nil
  if not has_gone_back then
    found = by_score(TIMES, '-inf', store.decimal(now), request.offset, envelope.batch_tasks)
  end
  answer.has_more = has_gone_back or #found == 2 * envelope.batch_tasks

  local bytes = 0
  for i = 1, #found, 2 do
    if bytes >= envelope.batch_bytes then
      answer.has_more = true
      break
    end
    local cron = { name = found[i], definition = store.call('HGET', CRONS, found[i]), time = found[i + 1] }
    if has_gone_back then
      cron.time, cron.set_ms = store.call('ZSCORE', TIMES, cron.name) or '', math.floor(tonumber(found[i + 1]))
    end
    if cron.definition then
      answer.crons[#answer.crons + 1], bytes = cron, bytes + #cron.definition
    else
      -- It was removed by hand, or by a release that knows no stamps.
      store.write('ZREM', TIMES, cron.name)
      store.write('ZREM', STAMPS, cron.name)
    end
  end
  return answer
end)
