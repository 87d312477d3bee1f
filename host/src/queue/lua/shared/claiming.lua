-- Putting tasks under a claim. A want is {executor, token, most, digest, at_most_once, group_concurrency}, with any
-- of concurrency, rate and group_rate, where a rate is {gap_ms, slack_ms}.

local function mark_running(t, want, holds, size)
  t.state, t.token, t.digest, t.holds, t.size = RUNNING, want.token, ARGV[want.digest], holds, size
  t.attempts, t.started = t.attempts + 1, now
  return pack_status(t)
end

-- A simple task has no status and no expiry. Those of one want differ only in size, in holding a group and in having a
-- blob, so they share a few statuses, which are kept at the want's numeric keys.
local function first_status(want, id, spec, holds, blob)
  local size = footprint(#id + #spec + blob)
  local kind = size + (holds and 1 or 0) + (blob > 0 and 2 or 0)
  local status = want[kind]
  if not status then
    local t = blank('')
    t.annexed = blob > 0
    status = mark_running(t, want, holds, size)
    want[kind] = status
  end
  return status
end

local function is_paused(executor)
  return call('SISMEMBER', key.paused, executor) == 1
end

-- The record of each want's claim, where its token is in use: then the reply to an earlier call was lost.
local function earlier_claims(wants)
  local tokens = {}
  for i, want in ipairs(wants) do
    tokens[i] = want.token
  end
  return values(key.claims, tokens)
end

local function open_claim(want, ids)
  if ids[1] then
    count(want.executor, RUNNING, #ids)
    write('HSET', key.claims, want.token, cmsgpack.pack({ want.executor, want.at_most_once, ids }))
    write('ZADD', key.leases, decimal(now + request.lease_ms), want.token)
  end
end
